// Finds the validation rows that a run has gained and lost between two steps, overall or for one reward term.

const OVERALL = "";

/** Returns an answer's score. The overall score is whether it is correct or, if no term decides that, its reward. */
function scoreOf(answer, term) {
  return term === OVERALL ? answer.correct ?? answer.reward : answer.rewards?.[term];
}

/** Returns each row of one set with its answers, and with their mean score if any has a score. */
function outcomesOf(answers, dataset, term) {
  const rows = new Map();
  for (const answer of answers.filter((each) => each.dataset === dataset)) {
    if (!rows.has(answer.index)) rows.set(answer.index, { answers: [] });
    rows.get(answer.index).answers.push(answer);
  }
  for (const row of rows.values()) {
    row.scored = row.answers.filter((answer) => scoreOf(answer, term) != null);
    // The scores are summed in order of size, so that the same scores always give the same mean.
    const scores = row.scored.map((answer) => Number(scoreOf(answer, term))).sort((a, b) => a - b);
    row.total = scores.reduce((sum, score) => sum + score, 0);
    row.score = scores.length ? row.total / scores.length : null;
    row.isVerdict = term === OVERALL && row.scored.some((answer) => answer.correct != null);
  }
  return rows;
}

/** Returns a row's best answer if `sign` is 1, and its worst answer if `sign` is -1. */
function extremeOf(row, term, sign) {
  const isAhead = (answer, other) => sign * (scoreOf(answer, term) - scoreOf(other, term)) > 0;
  return row.scored.reduce((kept, answer) => (isAhead(answer, kept) ? answer : kept), row.scored[0]) ?? row.answers[0];
}

/**
 * Sorts the rows of one set into lists. `earlier` is null if only one step is shown. `sign` is -1 for a penalty.
 *
 * Each entry has the row before and after, and one answer of each. A changed row shows answers that show the change.
 */
function listsOf(earlier, later, dataset, term, sign) {
  const before = outcomesOf(earlier ?? [], dataset, term);
  const entries = [...outcomesOf(later, dataset, term)].sort(([a], [b]) => a - b).map(([index, after]) => {
    const was = before.get(index);
    const gain = was?.score == null || after.score == null ? 0 : sign * (after.score - was.score);
    const toward = gain > 0 ? sign : -sign;
    const shown = [was && extremeOf(was, term, gain ? -toward : toward), extremeOf(after, term, toward)];
    return { rows: [was, after], shown, gain, rank: after.score == null ? null : sign * after.score };
  });
  const scored = entries.filter((entry) => entry.rank != null);
  const hasVerdicts = scored.some((entry) => entry.rows[1].isVerdict);
  // A reward has no known top, so a row is low if another has scored higher, or if no row has earned anything.
  const ranks = [...scored.map((entry) => entry.rank), ...[...before.values()].map((row) => sign * (row.score ?? NaN))];
  const highest = ranks.reduce((most, rank) => (rank > most ? rank : most), -Infinity);
  const top = hasVerdicts ? 1 : sign > 0 && highest <= 0 && scored.every((entry) => entry.rank === highest) ? 1 : highest;
  const low = scored.filter((entry) => !entry.gain && entry.rank < top && (!earlier || entry.rows[0])).sort((a, b) => a.rank - b.rank);
  const failed = entries.flatMap((entry) => {
    const answer = entry.rows[1].answers.find((each) => each.error);
    return answer ? [{ ...entry, shown: [entry.shown[0], answer] }] : [];
  });
  const lists = failed.length ? [["Failed", failed]] : [];
  if (earlier) {
    lists.push(["Lost", entries.filter((entry) => entry.gain < 0).sort((a, b) => a.gain - b.gain)]);
    lists.push(["Gained", entries.filter((entry) => entry.gain > 0).sort((a, b) => b.gain - a.gain)]);
  }
  const unmatched = earlier ? entries.filter((entry) => !entry.rows[0]) : [];
  if (unmatched.length) lists.unshift(["Not measured at the earlier step", unmatched]);
  const lowTitle = hasVerdicts ? ["Wrong", "Still wrong"] : ["Lowest", "Still lowest"];
  return [...lists, [lowTitle[Number(Boolean(earlier))], low], ["All rows", entries]];
}

/** Returns whether any text of an answer, including its transcript, has the query, which is in lower case. */
function mentions(answer, query) {
  const has = (value) => (typeof value === "object" ? Object.values(value ?? {}).some(has) : String(value).toLowerCase().includes(query));
  return has([answer.prompt, answer.completion, answer.answer, answer.error, answer.row, answer.messages]);
}
