// Draws the charts with Plotly. One legend serves all charts, so that no legend covers a curve.

const COLOURS = ["#2f81f7", "#e8710a", "#2da44e", "#e5484d", "#a371f7", "#12a5b0", "#db61a2", "#b08800"];
// Runs beyond the colours get other dashes.
const DASHES = ["", "9px,4px", "2px,3px", "9px,3px,2px,3px", "16px,4px", "4px,8px", "9px,3px,2px,3px,2px,3px", "2px,8px"];
const hiddenRuns = new Set();

function styleOf(index) {
  return { color: COLOURS[index % COLOURS.length], dash: DASHES[Math.floor(index / COLOURS.length) % DASHES.length] };
}

/** Plotly reads tags and entities in a name. */
function asPlotlyText(name) {
  return name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function column(points, index) {
  return points.map((point) => point[index]);
}

function tracesOf(curve, run) {
  const { color, dash } = styleOf(curve.run);
  const name = asPlotlyText(run.name);
  const hover = { hovertemplate: "step %{x}: %{y:.4g}", hoverlabel: { namelength: 40 } };
  const edge = { x: column(curve.band, 0), mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const line = { color, dash: dash || "solid", width: 2 };
  const x = column(curve.points, 0);
  const traces = [{ x, y: column(curve.points, 1), name, mode: x.length < 40 ? "lines+markers" : "lines", line, ...hover }];
  if (Object.keys(curve.coverage ?? {}).length) {
    const rows = x.map((step) => curve.coverage[step]);
    Object.assign(traces[0], {
      mode: "lines+markers", marker: { size: 8, symbol: rows.map((each) => (each ? "circle-open" : "circle")) },
      text: rows.map((each) => (each ? `, on ${each}` : "")), hovertemplate: `${hover.hovertemplate}%{text}`,
    });
  }
  if (curve.band.length) {
    traces.push({ ...edge, y: column(curve.band, 1) });
    traces.push({ ...edge, y: column(curve.band, 2), fill: "tonexty", fillcolor: `${color}26` });
  }
  if (curve.bound?.length) {
    const bound = { x: column(curve.bound, 0), y: column(curve.bound, 1), name: "confidence bound" };
    traces.push({ ...bound, mode: "lines", line: { ...line, width: 0.8 }, ...hover });
  }
  return traces;
}

function marksOf(curves, runs, faint) {
  const thresholds = new Set(curves.map((curve) => curve.threshold).filter(Number.isFinite));
  const across = [...thresholds].map((y) => ({
    type: "line", xref: "paper", x0: 0, x1: 1, y0: y, y1: y, line: { color: faint, dash: "dash", width: 1 },
    label: { text: `threshold ${y}`, textposition: "middle", yanchor: "top", font: { color: faint, size: 11 } },
  }));
  const upright = curves.flatMap((curve) => runs[curve.run].resumedAt.map((x) => ({
    type: "line", yref: "paper", x0: x, x1: x, y0: 0, y1: 1,
    line: { color: styleOf(curve.run).color, dash: "dot", width: 1 },
  })));
  return [...across, ...upright];
}

/** Returns values that the y axis must include, so that it does not blow rounding errors up to the plot's height. */
function leastRange(curves) {
  const value = curves[0]?.points[0][1] ?? 0;
  return [value - 0.001, value + 0.001];
}

function drawChart(plot, chart, runs) {
  const theme = getComputedStyle(document.documentElement);
  const [ink, faint, rule] = ["--ink", "--faint", "--rule"].map((name) => theme.getPropertyValue(name));
  const curves = chart.curves.filter((curve) => !hiddenRuns.has(runs[curve.run].name));
  const axis = { gridcolor: rule, zeroline: false, automargin: true, exponentformat: "e" };
  const hasFewSteps = curves.every((curve) => curve.points.at(-1)[0] <= 8);
  const layout = {
    margin: { t: 24, r: 8, b: 36, l: 44 }, showlegend: false, font: { color: ink, size: 11 },
    paper_bgcolor: "transparent", plot_bgcolor: "transparent", modebar: { bgcolor: "transparent", color: faint },
    xaxis: { ...axis, title: { text: "step" }, ...(hasFewSteps && { dtick: 1 }) }, yaxis: { ...axis, autorangeoptions: { include: leastRange(curves) } },
    shapes: marksOf(curves, runs, faint),
    uirevision: "kept", // A zoom survives new data.
  };
  // The buttons are listed, because some of Plotly's own would send the data to a server.
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };
  return Plotly.react(plot, curves.flatMap((curve) => tracesOf(curve, runs[curve.run])), layout, config);
}

function swatch(index) {
  const { color, dash } = styleOf(index);
  const [svg, line] = ["svg", "path"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  Object.assign(svg.style, { width: "44px", height: "8px" });
  Object.assign(line.style, { stroke: color, strokeWidth: 3, strokeDasharray: dash });
  line.setAttribute("d", "M0 4h44");
  svg.append(line);
  return svg;
}

function drawLegend(state) {
  const entries = state.runs.map((run, index) => {
    function onchange({ target }) {
      target.checked ? hiddenRuns.delete(run.name) : hiddenRuns.add(run.name);
      drawPlots(state);
    }
    const box = element("input", { type: "checkbox", checked: !hiddenRuns.has(run.name), onchange });
    return element("label", {}, box, swatch(index), element("bdi", {}, run.name));
  });
  const help = "Drag to zoom, and double-click to zoom out. A band reaches two standard errors to each side, a thin line"
    + " is a confidence bound, a hollow point is a validation that ended early, and a dotted upright line marks a step"
    + " that a run resumed from.";
  const parts = state.charts.length ? [...(entries.length > 1 ? entries : []), element("small", {}, help)] : [];
  document.getElementById("legend").replaceChildren(...parts);
}

function drawPlots(state) {
  const area = document.getElementById("charts");
  const known = new Map([...area.children].map((figure) => [figure.ariaLabel, figure]));
  const figures = state.charts.map(({ title }) => known.get(title) ?? element(
    "figure", { ariaLabel: title }, element("h3", {}, title), element("div", { className: "plot" }),
  ));
  if (figures.length !== known.size || figures.some((figure) => !figure.isConnected)) area.replaceChildren(...figures);
  state.charts.forEach((chart, index) => drawChart(figures[index].lastChild, chart, state.runs));
}
