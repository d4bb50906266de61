// The values at the step that the reader points at. Plotly's own label would show each line's nearest point, even
// that of a run which ended earlier.

/** The place of the point that stands for this step, or -1. */
function pointAt(line, step) {
  const place = line.x.findIndex((x) => x >= step);
  const covers = line.x[place] === step || (line.averaged && place > 0);
  return covers ? place : -1;
}

function showReadout(readout, lines, step) {
  const found = lines.map((line) => ({ line, place: pointAt(line, step) })).filter(({ place }) => place >= 0);
  // A point's neighbours count too, so that moving along a line shows each change.
  const format = formatterFor(found.flatMap(({ line, place }) => line.y.slice(Math.max(place - 1, 0), place + 2)));

  readout.replaceChildren();
  add(readout, "b", "", `step ${step}`);
  for (const { line, place } of found) {
    const value = line.y[place];
    const unscored = line.unscored?.[place];
    if (value == null && !unscored) continue;

    const row = add(readout, "div", "row");
    const label = add(row, "span");
    addSwatch(label, line.style);
    add(label, "bdi", "", line.label);
    add(row, "b", "", format(value));
    if (unscored) add(row, "span", "alert", `${formatPercent(unscored)} unscored`);
    if (line.low?.[place] != null) add(row, "span", "note", `${format(line.low[place])} to ${format(line.high[place])}`);
    const first = line.x[place - 1] + 1;
    if (line.averaged && first < line.x[place]) add(row, "span", "note", `mean of steps ${first} to ${line.x[place]}`);
  }
  readout.hidden = false;
}

/** `shownLines` gives the lines that the reader has not switched off. */
function followPointer(card, plot, shownLines) {
  const readout = add(card, "div", "readout");
  readout.hidden = true;
  plot.on("plotly_hover", ({ points, xvals: [pointer] }) => {
    const steps = points.map((point) => point.x);
    const nearest = steps.reduce((a, b) => (Math.abs(b - pointer) < Math.abs(a - pointer) ? b : a));
    showReadout(readout, shownLines(), nearest);
    const [from, to] = plot.layout.xaxis.range;
    readout.classList.toggle("left", nearest > (from + to) / 2); // away from the pointer
  });
  plot.on("plotly_unhover", () => (readout.hidden = true));
}
