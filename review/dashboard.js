// The dashboard of a review. It draws whatever the viewer may read, and asks for nothing else.

const SCREENING_ROWS = "membership-screening";
const ANNOTATION_ROWS = "reviewer-annotation";
const TOTALS = ["derived-summary", "project-screening", "search-population", "stage-annotation", "domain-reconciliation"];

// A vote adds no scope, so it need not have the long list of them read again.
export const scopesFollowSettings = true;

const kindOf = (it) => it.scope.split(":")[0];
const lastArgument = (it) => it.scope.split(":").at(-1);

export default async function draw(page) {
  const { selections, state } = page;
  const annotators = Map.groupBy(selections.filter((it) => it.metric === ANNOTATION_ROWS), lastArgument);
  // The totals come first, so that they share one snapshot however many members follow.
  const blocks = await page.query([
    ...TOTALS.flatMap((metric) => selections.filter((it) => it.metric === metric && ["project", "stage"].includes(kindOf(it)))),
    ...[...annotators].flatMap(([id, rows]) => (selections.some((it) => it.scope === `stage:${id}`) ? rows[0] : rows)),
    ...selections.filter((it) => it.metric === SCREENING_ROWS || kindOf(it) === "systematic-search"),
  ]);
  const all = (metric, kind) => blocks.filter((it) => it.metric === metric && kindOf(it) === kind);
  const [screening] = all("project-screening", "project");
  const stages = stagesOf(page, blocks.filter((it) => kindOf(it) === "stage" || it.metric === ANNOTATION_ROWS));
  const boards = stages.filter((it) => annotators.has(it.id) && (it.hasBegun || it.isOpen));
  const board = boards.find((it) => it.id === state.stage) ?? boards.findLast((it) => it.hasBegun) ?? boards.at(-1);
  return [
    headline(page, all("derived-summary", "project")[0]?.values, all("search-population", "project")[0]?.values),
    screening && [screeningCard(page, screening.values), await historyCard(page, screening)],
    screeningBoard(page, all(SCREENING_ROWS, "membership")),
    board && annotationBoard(page, await page.query(annotators.get(board.id)), boards, board),
    stagesCard(page, stages.filter((it) => it.values["stage-annotation"])),
    searchesCard(page, all("search-population", "systematic-search")),
  ];
}

/** A screening-only stage offers nobody a study, so any member's row tells whether it is open for annotation. */
function stagesOf({ labels }, blocks) {
  return [...Map.groupBy(blocks, lastArgument)].map(([id, ofStage]) => {
    const values = Object.fromEntries(ofStage.map((it) => [it.metric, it.values]));
    const members = ofStage.filter((it) => it.metric === ANNOTATION_ROWS).map((it) => it.values);
    const annotation = values["stage-annotation"];
    const work = annotation ? [annotation.unexcluded, annotation.excluded] : members;
    const hasBegun = work.some((it) => it.completed + it.in_progress > 0);
    return { id, name: labels[`stage:${id}`] ?? id, values, hasBegun, isOpen: members.some((it) => it.available > 0) };
  });
}

function headline({ ui }, summary, population) {
  if (!summary) return population && ui.figures([["Studies", population.studies], ["Searches", population.searches]]);
  return ui.figures([
    ["Studies", summary.studies],
    ["Screened", ui.percent(summary.screening_percent)],
    ["Included", summary.included],
    ["Excluded", summary.excluded],
  ]);
}

function screeningCard({ ui }, screening) {
  const votes = screening.profiles.reduce((sum, it) => sum + it.studies * (it.includes + it.excludes), 0);
  const waiting = screening.started - screening.sufficient - screening.conflicted;
  const parts = [
    { label: "Included", value: screening.included, tone: "green" },
    { label: "Excluded", value: screening.excluded, tone: "rose" },
    { label: "In conflict", value: screening.conflicted, tone: "amber" },
    { label: "Needs more votes", value: waiting, tone: "sky" },
    { label: "Not started", value: screening.not_started, tone: "grey" },
  ];
  const counts = [["Votes cast", votes], ["Decided", screening.sufficient], ["Undecided", screening.insufficient], ["Over-screened", screening.overscreened]];
  return ui.card("Screening", ui.breakdown(parts), ui.figures(counts));
}

async function historyCard({ ui, history }, screening) {
  const series = [
    { label: "Decided", tone: "blue", value: (it) => it.sufficient },
    { label: "Included", tone: "green", value: (it) => it.included },
    { label: "Excluded", tone: "rose", value: (it) => it.excluded },
  ];
  return ui.card("Progress over time", ui.timeline(await history(screening), series));
}

function stagesCard({ ui }, stages) {
  const parts = stages.map(({ name, values, hasBegun, isOpen }) => {
    if (!hasBegun) return ui.part(name, ui.note(isOpen ? "Nobody has begun to annotate." : "Nothing to annotate in this stage."));
    const { unexcluded: annotation, target } = values["stage-annotation"];
    const { unexcluded: reconciliation } = values["domain-reconciliation"];
    const summary = values["derived-summary"];
    return ui.part(
      name,
      ui.note(`${ui.percent(summary.annotation_percent)} annotated, of ${ui.format(summary.pool)} studies not excluded. Sessions needed: ${target}.`),
      ui.breakdown([
        { label: "Annotated", value: annotation.completed, tone: "blue" },
        { label: "In progress", value: annotation.in_progress, tone: "sky" },
        { label: "Not started", value: annotation.not_started, tone: "grey" },
      ]),
      ui.breakdown([
        { label: "Reconciled", value: reconciliation.completed, tone: "green" },
        { label: "In progress", value: reconciliation.in_progress, tone: "sky" },
        { label: "Ready", value: reconciliation.available, tone: "amber" },
        { label: "Not ready", value: reconciliation.not_ready, tone: "grey" },
      ]),
    );
  });
  return parts.length > 0 && ui.wideCard("Stages", ui.columns(parts));
}

/** Members by `score`, each with a bar of `parts` and those numbers. */
function leaderboard({ ui, labels, state }, blocks, score, parts) {
  const ranked = blocks.toSorted((a, b) => b.values[score] - a.values[score]);
  const partsOf = ({ values }) => parts.map(([field, label, tone]) => ({ label, value: values[field], tone }));
  const most = Math.max(...blocks.map((block) => partsOf(block).reduce((sum, it) => sum + it.value, 0)));
  const rows = ranked.map((block) => {
    const member = block.scope.split(":")[1];
    return [labels[`membership:${member}`] ?? member, ui.bar(partsOf(block), most), ...partsOf(block).map((it) => it.value)];
  });
  return ui.table(["Member", "", ...parts.map(([, label]) => label)], rows, { noun: "members", view: (state[score] ??= {}) });
}

function screeningBoard(page, blocks) {
  const parts = [["included", "Included", "green"], ["excluded", "Excluded", "rose"]];
  return blocks.length > 0 && page.ui.card("Screening by member", leaderboard(page, blocks, "screened", parts));
}

function annotationBoard(page, blocks, stages, shown) {
  const { ui, state, redraw } = page;
  const choose = (id) => {
    state.stage = id;
    redraw();
  };
  const parts = [["completed", "Completed", "blue"], ["in_progress", "In progress", "sky"]];
  return ui.card(
    "Annotation by member",
    ui.tabs(stages.map((it) => [it.id, it.name]), shown.id, choose) || ui.note(shown.name),
    leaderboard(page, blocks, "completed", parts),
  );
}

function searchesCard({ ui, labels }, blocks) {
  const most = Math.max(...blocks.map((it) => it.values.studies));
  const row = ({ scope, values }) => [labels[scope], ui.bar([{ label: "Studies", value: values.studies, tone: "blue" }], most), values.studies];
  return blocks.length > 0 && ui.card("Searches", ui.table(["Search", "", "Studies"], blocks.map(row), { noun: "searches" }));
}
