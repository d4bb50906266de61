// Every setting, and above them those in which the runs differ.

function showSettings(runs) {
  const compared = runs.length > 1;
  const rows = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))].map((name) => {
    const values = runs.map((run) => run.settings[name] ?? null);
    return { name, values: values.map((value) => (typeof value === "string" ? value : JSON.stringify(value))) };
  });
  const differences = rows.filter(({ name, values }) => name !== "output_dir" && new Set(values).size > 1);

  const heading = compared ? [{ name: "run", values: runs.map((run) => run.name) }] : [];
  for (const row of [...heading, ...differences]) addSetting(byId("differences"), row, compared);
  if (compared && !differences.length) add(byId("differences"), "p", "verdict note", "The runs have the same settings.");
  for (const row of rows) addSetting(byId("settings"), row, compared);
}

/** On a narrow screen the values stand one below another, so each has its run's colour. */
function addSetting(parent, { name, values }, compared) {
  const row = add(parent, "div", "setting");
  add(row, "div", "", name);
  values.forEach((value, index) => {
    const cell = add(row, "div");
    if (compared) addSwatch(cell, index);
    add(cell, "div", "text", value);
  });
}
