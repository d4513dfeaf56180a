// Puts the page together from its own data or, in a live report, from what the server sends.

const POLL_MILLISECONDS = 1500;
const isLive = "live" in document.body.dataset;
const views = new Map();
let state = embedded("state");

async function request(route) {
  const response = await fetch(route);
  const body = await response.json();
  if (!response.ok) throw new Error(body);
  return body;
}

/** Returns a function that gives a run's answers at a step. It remembers the last few, until the run resumes. */
function loaderOf(name) {
  const kept = new Map();
  return async (step) => {
    const index = state.runs.findIndex((run) => run.name === name);
    const key = `${step} ${state.runs[index].resumedAt}`;
    if (!kept.has(key)) {
      const route = `answers/${index}/${step}`;
      const answers = isLive ? await request(route) : { ...embedded(route), images: embedded(`images/${index}`) };
      if (!answers) throw new Error(`the run has not kept those of step ${step}.`);
      if (kept.size >= 4) kept.delete(kept.keys().next().value);
      kept.set(key, answers);
    }
    return kept.get(key);
  };
}

function show() {
  drawLegend(state);
  drawPlots(state);
  state.runs.forEach((run, index) => {
    if (!views.has(run.name)) {
      const has = (step) => isLive || document.getElementById(`answers/${index}/${step}`) !== null;
      views.set(run.name, [new AnswersView(loaderOf(run.name), has, state.runs.length === 1), new SamplesView()]);
      document.getElementById("runs").append(...views.get(run.name).map((view) => view.root));
    }
    views.get(run.name).forEach((view) => view.update(run));
  });
}

async function follow() {
  let problem;
  try {
    const news = await request(`state?after=${document.body.dataset.live}`);
    problem = news.problem;
    if (news.state) {
      state = news.state;
      document.body.dataset.live = state.version;
      document.title = `rljob: ${state.runs.map((run) => run.name).join(", ")}`;
      document.getElementById("summary").innerHTML = state.summary; // The server's template has escaped every text.
      show();
    }
  } catch {
    problem = "This page is no longer current, because `rljob report --live` does not answer.";
  }
  Object.assign(document.getElementById("problem"), { textContent: problem, hidden: !problem });
  setTimeout(follow, POLL_MILLISECONDS);
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawPlots(state));
show();
if (isLive) follow();
