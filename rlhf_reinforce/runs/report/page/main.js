// Fills the page from its data. The scripts are joined into one, of which this is the last part.

function showPage({ written, runs, charts, uncharted }) {
  const compared = runs.length > 1;
  const title = add(byId("title"), "span", "", compared ? `${runs.length} runs compared` : `Run ${runs[0].name}`);
  document.title = title.textContent;
  byId("written").textContent = `Written ${written}`;

  runs.forEach((run, index) => showSummary(run, index, compared));
  showSamples(runs);
  showSettings(runs);

  byId("curves").hidden = !charts.length;
  if (uncharted) add(byId("curves"), "p", "note", `${uncharted} more metrics are in metrics.jsonl.`);
  const lastStep = Math.max(1, ...runs.map((run) => run.step));
  const rescalings = runs.flatMap((run, index) =>
    run.changes.filter(({ rescaled }) => Object.keys(rescaled).length).map(({ step }) => ({ step, style: index })),
  );
  const plotters = charts.map((chart) => addChart(chart, { compared, lastStep, rescalings }));
  for (const plot of plotters) plot();
}

showPage(JSON.parse(byId("data").textContent));
