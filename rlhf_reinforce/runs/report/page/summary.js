// The card of each run: how far it is, where it began and is now, and what the diagnosis found.

function showSummary(run, index, compared) {
  const card = add(byId("runs"), "div", "card run");
  card.style.borderLeftColor = lineStyle(index).colour;

  const { max_steps, model, dataset, algorithm } = run.settings;
  const heading = add(card, "h3", "row");
  if (compared) add(heading, "span", "", run.name);
  add(heading, "span", compared ? "note" : "", `step ${run.step} of ${max_steps}`);
  const sources = add(card, "div", "row note");
  for (const [name, value] of Object.entries({ algorithm, model, dataset })) {
    if (value) addPair(sources, `${name}:`, value);
  }

  const figures = add(card, "div", "figures");
  for (const figure of run.figures) addFigure(figures, figure);

  for (const change of run.changes) addChange(card, change);
  for (const finding of run.findings) addFinding(card, finding);
  if (run.verdict) add(card, "p", "verdict note", run.verdict);
}

function addFigure(parent, { name, ends }) {
  const figure = add(parent, "div", "figure");
  add(figure, "h3", "", name);
  const row = add(figure, "div", "ends");
  ends.forEach(({ value, when, interval, unscored }, index) => {
    if (index > 0) add(row, "div", "", "→");
    const end = add(row, "div");
    add(end, "div", "value", value);
    if (unscored) add(end, "div", "alert", unscored);
    add(end, "div", "note", when);
    if (interval) add(end, "div", "note", interval);
  });
}

function addChange(card, { step, settings, rescaled }) {
  const metrics = Object.keys(rescaled).join(" and ");
  const sentences = [
    settings.length && `A resume at step ${step} changed ${settings.join(", ")}.`,
    metrics && `Values of ${metrics} from before step ${step} do not compare with later ones, so the charts mark it.`,
  ];
  add(card, "p", "change note", sentences.filter(Boolean).join(" "));
}

function addFinding(card, { step, message, over }) {
  const finding = add(card, "p", over == null ? "finding" : "finding over");
  if (over == null) add(finding, "b", "", `Since step ${step}. `);
  // A message puts the names of settings between backticks.
  message.split("`").forEach((part, index) => add(finding, index % 2 ? "code" : "span", "", part));
}
