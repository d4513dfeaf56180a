// Shows a run's validation answers and its last training samples, as lists that fold, page and can be searched.

function rounded(score) {
  return score == null ? "none" : String(Number(score.toPrecision(3)));
}

function transcriptOf(answer) {
  const messages = (answer.messages ?? []).flatMap((message) => [
    element("small", {}, message.role),
    message.reasoning_content && text(message.reasoning_content),
    message.content && text(message.content),
    ...(message.tool_calls ?? []).map(({ function: call }) => {
      return text(`${call.name}(${typeof call.arguments === "string" ? call.arguments : JSON.stringify(call.arguments)})`);
    }),
  ]);
  const summary = element("summary", {}, `All ${answer.messages?.length} messages`);
  return messages.length > 0 && element("details", { className: "transcript" }, summary, messages);
}

function promptCell(answer, images = {}) {
  const pictures = (answer.images ?? []).filter((name) => Object.hasOwn(images, name)).map(
    (name) => element("img", { alt: `image ${name}`, src: `data:image/webp;base64,${images[name]}` }),
  );
  const gold = answer.answer != null && [element("small", {}, "Right answer"), text(answer.answer)];
  return element("div", { className: "prompt" }, element("small", {}, answer.row), pictures, text(answer.prompt ?? ""), gold);
}

function replyCell(heading, answer) {
  const notes = Object.entries(answer.rewards ?? {}).map(([term, score]) => `${term} ${rounded(score)}`);
  if (answer.truncated) notes.push("cut off");
  if (answer.error) notes.push(`failed: ${answer.error}`);
  const parts = [text(answer.completion ?? ""), element("small", {}, notes.join(", ")), transcriptOf(answer)];
  return element("div", { className: "reply" }, element("small", {}, heading), parts);
}

function comparedRow(entry, steps, images) {
  const cells = entry.rows.map((row, at) => {
    if (!row) return steps[at] !== "" && element("small", {}, `Step ${steps[at]} did not measure this row.`);
    const score = row.isVerdict ? `${row.total}/${row.scored.length} correct` : `score ${rounded(row.score)}`;
    return replyCell(`Step ${steps[at]}: ${score}`, entry.shown[at]);
  });
  return element("div", { className: "row" }, promptCell(entry.shown[1], images), cells);
}

/** Shows the answers of one run. `load` returns the answers of a step, and `has` says whether it can. */
class AnswersView {
  constructor(load, has, isOpen) {
    Object.assign(this, { load, has, isChosen: false, drawings: 0, folded: new Map([["All rows", true], ["Not measured at the earlier step", true]]) });
    const onchange = () => this.draw();
    const choose = () => { this.isChosen = true; this.draw(); };
    this.earlier = element("select", { onchange: choose });
    this.later = element("select", { onchange: choose });
    this.dataset = element("select", { onchange });
    this.term = element("select", { onchange });
    this.search = element("input", { type: "search", oninput: onchange });
    this.title = element("summary");
    this.note = element("p");
    this.lists = element("div", { className: "lists" });
    const controls = element(
      "div", { className: "controls" }, labelled("From step", this.earlier), labelled("To step", this.later),
      labelled("Set", this.dataset), labelled("Judged by", this.term), labelled("Search", this.search),
    );
    const properties = { className: "answers", open: isOpen, ontoggle: onchange };
    this.root = element("details", properties, this.title, this.note, controls, this.lists);
  }

  /** Takes the run's latest state. The lists are left as they are, unless they show other steps now. */
  update(run) {
    this.run = run;
    const steps = run.steps.filter(this.has);
    const options = steps.map((step) => [step, run.coverage[step] ? `${step} (${run.coverage[step]})` : String(step)]);
    const before = [this.earlier.value, this.later.value].join();
    const compared = run.compared.length > 1 ? run.compared : ["", run.compared[0]];
    const chosen = this.isChosen ? [this.earlier.value, this.later.value] : compared;
    if (String(steps) !== String(this.steps) || String(chosen) !== before) {
      setOptions(this.earlier, [["", "none"], ...options], chosen[0]);
      setOptions(this.later, options, chosen[1]);
    }
    this.steps = steps;
    this.root.hidden = !steps.length;
    this.title.replaceChildren("Validation answers of ", element("bdi", {}, run.name));
    const lacking = `This file has the answers of ${steps.length} of ${run.steps.length} validations, and`
      + " `rljob report --live` shows them all.";
    this.note.textContent = [run.comparison, steps.length < run.steps.length ? lacking : ""].join(" ").trim();
    if (before !== [this.earlier.value, this.later.value].join()) this.draw();
  }

  async draw() {
    if (!this.root.open || !this.steps.length) return;
    const drawing = ++this.drawings;
    const steps = [this.earlier.value, this.later.value];
    let lists;
    try {
      const loaded = await Promise.all(steps.map((step) => (step === "" ? null : this.load(step))));
      if (drawing === this.drawings) lists = this.listsFor(steps, ...loaded);
    } catch (error) {
      lists = [element("p", { className: "warning" }, `The answers cannot be read: ${error.message}`)];
    }
    if (drawing === this.drawings) this.lists.replaceChildren(...lists);
  }

  listsFor(steps, earlier, later) {
    const datasets = [...new Set(later.answers.map((answer) => answer.dataset))];
    setOptions(this.dataset, datasets.map((name) => [name, name]));
    const weights = this.run.weights[this.dataset.value] ?? {};
    setOptions(this.term, [[OVERALL, "Overall"], ...Object.keys(weights).map((name) => [name, name])]);
    this.dataset.parentElement.hidden = datasets.length < 2;
    const term = this.term.value;
    const query = this.search.value.trim().toLowerCase();
    const lists = listsOf(earlier?.answers, later.answers, this.dataset.value, term, weights[term] < 0 ? -1 : 1);
    const leftOut = Math.max(earlier?.leftOut ?? 0, later.leftOut);
    const cut = leftOut ? [element("p", { className: "warning" }, `The last ${leftOut} answers are left out.`)] : [];
    return cut.concat(lists.map(([title, all]) => {
      const entries = query ? all.flatMap((entry) => matching(entry, query)) : all;
      const summary = element("summary", {}, `${title}: ${entries.length}${query ? ` of ${all.length}` : ""}`);
      const rows = paged(entries, (entry) => comparedRow(entry, steps, later.images));
      const list = element("details", { open: !this.folded.get(title) }, summary, rows);
      list.ontoggle = () => this.folded.set(title, !list.open);
      return list;
    }));
  }
}

/** Returns a list of the entry if any of its answers has the query, and makes the entry show such an answer. */
function matching(entry, query) {
  const found = entry.rows.map((row, at) => row && [entry.shown[at], ...row.answers].find((each) => mentions(each, query)));
  return found.some(Boolean) ? [{ ...entry, shown: found.map((answer, at) => answer ?? entry.shown[at]) }] : [];
}

/** Shows the last training samples of one run, the newest first. New samples wait while the list is open. */
class SamplesView {
  constructor() {
    this.search = element("input", { type: "search", oninput: () => this.draw() });
    this.title = element("summary");
    this.list = element("div");
    this.newer = element("button", { onclick: () => this.draw() }, "Show newer samples");
    const controls = element("div", { className: "controls" }, labelled("Search", this.search), this.newer);
    this.root = element("details", { className: "samples", ontoggle: () => this.draw() }, this.title, controls, this.list);
  }

  update(run) {
    this.samples = run.samples;
    this.root.hidden = !run.samples.length;
    this.newer.hidden = run.samples[0]?.step === this.newestShown;
    this.title.replaceChildren("The last training samples of ", element("bdi", {}, run.name));
  }

  draw() {
    const query = this.search.value.trim().toLowerCase();
    const rowOf = (sample) => element(
      "div", { className: "row" }, promptCell(sample), replyCell(`Step ${sample.step}: reward ${rounded(sample.reward)}`, sample),
    );
    this.list.replaceChildren(paged(this.samples.filter((sample) => mentions(sample, query)), rowOf));
    this.newestShown = this.samples[0]?.step;
    this.newer.hidden = true;
  }
}
