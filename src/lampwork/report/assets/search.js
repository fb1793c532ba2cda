// The search box, and the start of the page.

const MOST_FOUND = 60;

function* searchable() {
  const own = (flow) => flows[flow].version === state.version,
    isShown = (flow) => flow === shownFlow();
  const shownFirst = (items) => [
    ...items.filter((item) => isShown(item.flow)),
    ...items.filter((item) => own(item.flow) && !isShown(item.flow)),
  ];
  for (const scope of shownFirst(scopes).filter((scope) => scope.path)) {
    yield ["module", scope.path, flows[scope.flow].name, () => openScope(scopes.indexOf(scope))];
  }
  for (const row of rows)
    yield [
      row.kind === "torch" ? "PyTorch" : row.kind,
      row.name,
      `${row.pass} ${duration(row.seconds)}`,
      () => pickUnits(row.units),
    ];
  for (const [id, line] of lines.entries()) yield ["line", line.text, placeOf(id), () => pickLine(id)];
  for (const op of shownFirst(ops).filter((op) => op.drawnAs !== null)) {
    yield ["node", op.label, `${flows[op.flow].name} · ${op.code.split(" ")[0]} · ${op.module}`, () => pickOp(op.id)];
  }
}

function search() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean),
    found = [];
  $("found").hidden = !words.length;
  for (const [kind, name, detail, act] of words.length ? searchable() : []) {
    const text = `${kind} ${name} ${detail}`.toLowerCase();
    if (!words.every((word) => text.includes(word))) continue;
    const choose = () => {
      $("found").hidden = true;
      act();
    };
    found.push(
      make(
        "div",
        { role: "option", "aria-selected": !found.length, act: choose },
        make("span.faint", {}, kind),
        make("code", {}, name),
        make("span.faint", {}, detail),
      ),
    );
    if (found.length === MOST_FOUND) break;
  }
  fill("found", found.length ? found : empty("Nothing matches."));
}

function wireSearch() {
  $("search").oninput = $("search").onfocus = search;
  $("search").onkeydown = (event) => {
    const options = [...$("found").querySelectorAll("[role]")],
      at = options.findIndex((option) => option.ariaSelected === "true");
    const next = options[at + ({ ArrowDown: 1, ArrowUp: -1 }[event.key] ?? NaN)];
    if (event.key === "Enter") options[at]?.click();
    if (!next) return;
    event.preventDefault();
    options[at].ariaSelected = "false";
    next.ariaSelected = "true";
    reveal($("found"), next);
  };
  document.addEventListener("click", (event) => {
    if (!$("finder").contains(event.target)) $("found").hidden = true;
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") $("found").hidden = true;
    if (event.key === "/" && event.target.tagName !== "INPUT") {
      event.preventDefault();
      $("search").select();
    }
  });
}

drawSummary();
drawSource();
wireGraph();
wireSearch();
$("guard-filter").oninput = drawGuards;
if (versions.length) {
  const seconds = versions.map((version) => total(version.rows.map((row) => rows[row].seconds)));
  showVersion(seconds.indexOf(Math.max(...seconds)));
  light();
  window.addEventListener("resize", () => {
    drawMemory();
    light();
  });
}
