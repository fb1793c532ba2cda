// The three linked panes: source, graph and kernels. One selection lights all of them.

const state = {
  version: 0,
  scope: null,
  row: null,
  language: "",
  ops: new Set(),
  units: new Set(),
  lines: new Set(),
  op: null,
};
let zoom = 1;
const PICKABLE = "[data-op], [data-unit], [data-scope]";

const shownFlow = () => scopes[state.scope]?.flow;
const scopeOf = (op) => ops[ops[op].drawnAs]?.scope ?? null;
const ancestry = (scope) => (scope === null ? [] : [...ancestry(scopes[scope].parent), scope]);
const lineLink = (line) => make("button.link", { act: () => pickLine(line) }, placeOf(line));

// Selecting

function pickLine(line) {
  const picked = lines[line].ops;
  select({ ops: picked, units: picked.flatMap((op) => ops[op].units), lines: [line] });
}

function pickOp(id) {
  const op = ops[id];
  // Graphs share lines and modules, not nodes.
  const near =
    op.line === null
      ? []
      : lines[op.line].ops.filter(
          (other) =>
            ops[other].flow !== op.flow &&
            ops[other].module === op.module &&
            flows[ops[other].flow].version === flows[op.flow].version,
        );
  const twins = near.filter((other) => ops[other].label === op.label && flows[ops[other].flow].name !== "backward");
  const gradients = near.filter((other) => flows[ops[other].flow].name === "backward");
  const related = twins.length ? [...twins, ...gradients] : near;
  const running = op.units.length ? op.units : related.flatMap((other) => ops[other].units);
  select({ op: id, ops: [id, ...related], units: running, lines: [op.line], flow: op.flow });
}

const isWithin = (path, module) => path === module || path.startsWith(`${module}.`);

function pickModules(paths) {
  // A view is drawn as its source, which may be another module's.
  const isInside = (op) => paths.some((path) => isWithin(op.module, path));
  const inside = ops.filter(
    (op) => flows[op.flow].version === state.version && isInside(op) && isInside(ops[op.drawnAs] ?? op),
  );
  select({
    ops: inside.map((op) => op.id),
    units: inside.flatMap((op) => op.units),
    lines: inside.map((op) => op.line),
  });
  // A kernel is drawn in one module, though its nodes may be from several. So go to where most of them are.
  const homes = inside.filter((op) => op.flow === shownFlow() && op.scope !== null).map((op) => op.scope);
  const own = scopes.findIndex((scope) => scope.flow === shownFlow() && scope.path === paths[0]);
  const count = (scope) => homes.filter((home) => home === scope).length;
  const [fullest] = distinct(homes).sort((a, b) => count(b) - count(a));
  const scope = paths.length > 1 ? flows[shownFlow()]?.top : own < 0 ? fullest : own;
  if (scope !== undefined) openScope(scope);
  reveal($("graph"), $("graph").querySelector(".node.lit"), { sideways: true });
}

function pickUnits(picked) {
  const fused = picked.flatMap((unit) => units[unit].ops);
  select({
    ops: fused,
    units: picked,
    lines: fused.map((op) => ops[op].line),
    version: rows[units[picked[0]].row].version,
  });
}

function select(picked) {
  Object.assign(state, {
    op: picked.op ?? null,
    ops: new Set(picked.ops),
    units: new Set(picked.units),
    lines: new Set(distinct(picked.lines)),
  });
  const found = distinct(picked.ops.map((op) => ops[op].flow));
  const own = found.filter((flow) => flows[flow].version === state.version);
  const preferred = (own.length ? own : found).sort(
    (a, b) => (flows[b].name === "forward") - (flows[a].name === "forward"),
  );
  const flow = picked.flow ?? (found.includes(shownFlow()) ? shownFlow() : preferred[0]);
  const version = flows[flow]?.version ?? picked.version ?? state.version;
  if (version !== state.version) showVersion(version);
  if (flow !== undefined) showFlow(flow);
  const candidates = distinct(picked.units.map((unit) => units[unit].row)).filter(
    (row) => rows[row].version === state.version,
  );
  const ofPass = candidates.filter((row) => rows[row].pass === flows[flow]?.name);
  const [row] = (ofPass.length ? ofPass : candidates).sort((a, b) => rows[b].seconds - rows[a].seconds);
  showKernel(row ?? (picked.ops.length || picked.lines.length ? null : state.row));
  light();
  reveal($("source"), $("source").querySelector(".lit"));
  reveal($("kernels"), $("kernels").querySelector(".current"));
}

function light() {
  const selected = [...state.ops].filter((op) => ops[op].flow === shownFlow());
  const marked = {
    op: new Set(selected.map((op) => ops[op].drawnAs)),
    scope: new Set(selected.flatMap((op) => ancestry(scopeOf(op)))),
    unit: state.units,
    line: state.lines,
    row: new Set([...state.units].map((unit) => units[unit].row)),
  };
  for (const [kind, numbers] of Object.entries(marked)) {
    for (const element of document.querySelectorAll(`[data-${kind}]`)) {
      element.classList.toggle("lit", numbers.has(+element.dataset[kind]));
    }
  }
  describeSelection();
  lightSections();
}

function describeSelection() {
  const op = ops[state.op];
  if (op) {
    const facts = [op.type, op.module, op.isSaved && "saved for backward"].filter(Boolean).join(" · ");
    fill("picked", make("p.mono", {}, op.code), make("p.faint", {}, op.line !== null && lineLink(op.line), facts));
  } else if (state.ops.size) {
    const counts = versions[state.version].flows.map((flow) => [
      [...state.ops].filter((op) => ops[op].flow === flow).length,
      flow,
    ]);
    const running = [...state.units]
      .map((unit) => units[unit])
      .filter((unit) => rows[unit.row].version === state.version);
    const seconds = duration(total(running.map((unit) => unit.seconds)));
    const where = counts
      .filter(([count]) => count)
      .map(([count, flow]) => `${counted(count, "node")} in ${flows[flow].name}`);
    fill(
      "picked",
      make("p", {}, where.join(", ")),
      make("p.faint", {}, `Run by ${counted(running.length, "kernel")}${seconds && `, in ${seconds}`}`),
    );
  } else {
    fill("picked", make("p.faint", {}, "Click a source line, a node or a kernel to find the others."));
  }
}

// Source

function drawSource() {
  const numbers = new Map(lines.map((line, id) => [`${line.number} ${line.path}`, id]));
  const breaks = new Set(data.breaks.map((found) => found.line));
  const seconds = lines.map((line) =>
    total(distinct(line.ops.flatMap((op) => ops[op].units)).map((unit) => units[unit].seconds)),
  );
  const most = seconds.reduce((a, b) => Math.max(a, b), 1e-12);
  const files = data.files.map((file) =>
    make(
      "div",
      {},
      make("h3", { title: file.path }, `Source: ${fileName(file.path)}`),
      file.lines.map(([number, text], at) => {
        const id = numbers.get(`${number} ${file.path}`);
        const tag = `div.line${at && file.lines[at - 1][0] !== number - 1 ? ".gap" : ""}${breaks.has(id) ? ".break" : ""}`;
        const cells = [
          make("span", {}, String(number)),
          make("span", {}, text),
          breaks.has(id) && make("em", {}, "◀ graph break"),
        ];
        if (id === undefined) return make(tag, {}, cells);
        lines[id].text = text.trim();
        const heat = `--heat:${percent(0.2 + (0.8 * seconds[id]) / most)}`;
        return make(
          tag,
          {
            "data-line": id,
            style: heat,
            title: seconds[id] ? `${duration(seconds[id])} in its kernels` : "",
            act: () => pickLine(id),
          },
          cells,
        );
      }),
    ),
  );
  fill("source", files.length ? files : empty("No source lines are known."));
}

// Graph

// Opens the flow where the selection is, and stays put if some of that is in sight.
function showFlow(flow) {
  const wanted =
    state.op !== null && ops[state.op].flow === flow
      ? [state.op]
      : [...state.ops].filter((op) => ops[op].flow === flow);
  const homes = distinct(wanted.map(scopeOf));
  const samePath = scopes.findIndex((scope) => scope.flow === flow && scope.path === scopes[state.scope]?.path);
  const scope = homes.includes(samePath) || !homes.length ? samePath : homes[0];
  showScope(scope < 0 ? flows[flow].top : scope);
  const drawn = wanted.map((op) => $("graph").querySelector(`[data-op="${ops[op].drawnAs}"]`));
  reveal($("graph"), drawn.find(Boolean), { sideways: true });
}

function showScope(scope) {
  if (scope === state.scope) return;
  state.scope = scope;
  const svg = new DOMParser().parseFromString(scopes[scope].svg, "image/svg+xml").documentElement;
  for (const element of svg.querySelectorAll(PICKABLE)) {
    element.setAttribute("role", "button");
    element.setAttribute("tabindex", 0);
  }
  fill("graph", svg);
  keepInAddress();
  fill(
    "flows",
    versions[state.version].flows.map((flow) =>
      tab(flows[flow].name[0].toUpperCase() + flows[flow].name.slice(1), flow === shownFlow(), () => {
        showFlow(flow);
        light();
      }),
    ),
  );
  const path = ancestry(scope),
    name = (id) => scopes[id].path.slice(scopes[scopes[id].parent]?.path.length).replace(/^\./, "");
  fill(
    "crumbs",
    path.length > 1 &&
      path.map((id, at) =>
        id === scope
          ? make("code", {}, name(id))
          : make("button.link", { act: () => openScope(id) }, `${at ? name(id) : "all"} ›`),
      ),
  );
  setZoom(Math.max(Math.min(1.15, widthFit(), Math.max(heightFit(), 0.95)), 0.66));
  $("graph").scrollTo(($("graph").scrollWidth - $("graph").clientWidth) / 2, 0);
}

function keepInAddress() {
  const { flow, path } = scopes[state.scope];
  const place = new URLSearchParams({ version: state.version + 1, graph: flows[flow].name, module: path });
  if (location.protocol !== "about:") history.replaceState(null, "", `#${place}`); // a notebook's frame has none
}

function openAddress(hash) {
  const place = new URLSearchParams(hash.slice(1));
  const scope = scopes.findIndex(
    ({ flow, path }) =>
      flows[flow].version + 1 === +place.get("version") &&
      flows[flow].name === place.get("graph") &&
      path === place.get("module"),
  );
  if (scope >= 0) openScope(scope);
}

function openScope(scope) {
  const version = flows[scopes[scope].flow].version;
  if (version !== state.version) showVersion(version);
  showScope(scope);
  light();
}

const diagramSize = () => $("graph").querySelector("svg")?.viewBox.baseVal;
const widthFit = () => ($("graph").offsetWidth - 18) / diagramSize().width;
const heightFit = () => ($("graph").offsetHeight - 4) / diagramSize().height;

function setZoom(scale) {
  const pane = $("graph"),
    svg = pane.querySelector("svg");
  if (!svg) return;
  const middle = [(pane.scrollLeft + pane.clientWidth / 2) / zoom, (pane.scrollTop + pane.clientHeight / 2) / zoom];
  zoom = Math.min(Math.max(scale, 0.05), 3);
  svg.setAttribute("width", diagramSize().width * zoom);
  svg.setAttribute("height", diagramSize().height * zoom);
  pane.scrollTo(middle[0] * zoom - pane.clientWidth / 2, middle[1] * zoom - pane.clientHeight / 2);
}

function wireGraph() {
  const pane = $("graph");
  let dragged = 0;
  pane.addEventListener("pointerdown", () => {
    dragged = 0;
  });
  pane.addEventListener("pointermove", (event) => {
    if (event.buttons !== 1 || event.pointerType !== "mouse") return;
    dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
    pane.scrollBy(-event.movementX, -event.movementY);
  });
  const pick = (event) => {
    const { op, unit, scope } = event.target.closest(PICKABLE)?.dataset ?? {};
    if (scope) openScope(+scope);
    else if (op) pickOp(+op);
    else if (unit) pickUnits([+unit]);
    else select({ ops: [], units: [], lines: [] });
  };
  pane.addEventListener("click", (event) => dragged <= 6 && pick(event));
  pane.addEventListener("keydown", (event) => event.target !== pane && isPress(event) && pick(event));
  pane.addEventListener(
    "wheel",
    (event) => {
      if (!event.ctrlKey) return;
      event.preventDefault();
      setZoom(zoom * Math.exp(-event.deltaY / 300));
    },
    { passive: false },
  );
  $("zoom-in").onclick = () => setZoom(zoom * 1.25);
  $("zoom-out").onclick = () => setZoom(zoom / 1.25);
  $("zoom-fit").onclick = () => diagramSize() && setZoom(Math.min(1.15, widthFit(), heightFit()));
}

// Kernels

// The modules that a row's launches are from, with a star for a layer's number.
function moduleOf(row) {
  const paths = distinct(row.units.map((unit) => ops[units[unit].ops[0]]?.module || null));
  const kinds = distinct(paths.map((path) => (paths.length > 1 ? path.replace(/\b\d+\b/g, "*") : path)));
  return kinds.length > 1 ? `${kinds[0]}, …` : (kinds[0] ?? "");
}

function drawKernels() {
  const sorted = [...versions[state.version].rows].sort((a, b) => rows[b].seconds - rows[a].seconds);
  const hasBackward = sorted.some((id) => rows[id].pass === "backward");
  const body = sorted.map((id) => {
    const row = rows[id];
    return make(
      `tr.${row.kind}`,
      { "data-row": id, act: () => pickUnits(row.units) },
      make("td.name", { title: row.name }, row.name, " ", make("span.faint", {}, moduleOf(row))),
      make("td.faint", {}, hasBackward ? (row.pass === "backward" ? "bwd" : "fwd") : ""),
      make("td.number.faint", {}, `×${row.launches}`),
      meter(duration(row.seconds), row.seconds / (rows[sorted[0]].seconds || 1)),
      make("td.number", {}, row.kind === "torch" ? "in PyTorch" : row.speed),
      meter(row.ofLimit, row.limitShare),
    );
  });
  fill(
    "kernels",
    body.length
      ? table(["name", "", "", ">time", ">speed", ">of limit"], body)
      : empty("This version has no kernels of ours."),
  );
  showKernel(sorted[0] ?? null);
}

function showKernel(id) {
  const row = rows[id],
    previous = state.row;
  state.row = id;
  for (const element of $("kernels").querySelectorAll("[data-row]"))
    element.classList.toggle("current", +element.dataset.row === id);
  $("kernel-facts").hidden = !row;
  if (!row) return void [fill("languages"), fill("listing", state.lines.size + state.ops.size && "No kernel runs this.")];
  const unit = row.units.find((unit) => state.units.has(unit)) ?? row.units[0];
  const fused = units[unit].ops.map((op) => ops[op]);
  const facts = [
    row.seconds &&
      `${duration(row.seconds / (row.launches || 1))} each, ${percent(row.seconds / data.seconds)} of the call`,
    row.laps !== null && `in a loop of ${counted(row.laps, "lap")}`,
    row.operation === "OP" && "multiplies in integers",
    row.flops &&
      scaled(row.flops / (row.laps || 1), [
        [1e9, `G${row.operation}`],
        [1e6, `M${row.operation}`],
        [1e3, `k${row.operation}`],
      ]),
    row.bytes && `moves ${size(row.bytes / (row.laps || 1))}`,
  ];
  fill(
    "kernel-facts",
    make(
      "p",
      {},
      make("b.mono", {}, row.name),
      " ",
      make("span.faint.mono", {}, fused.map((op) => op.label.split(" ")[0]).join(", ")),
    ),
    make("p.faint", {}, distinct(fused.map((op) => op.line)).map(lineLink), facts.filter(Boolean).join(" · ")),
  );
  if (id !== previous) showListing();
}

function showListing() {
  const row = rows[state.row],
    languages = Object.keys(row.listings);
  const language = languages.includes(state.language) ? state.language : languages[0];
  const title = (name) => {
    const [dtype, rows, vectors, ...rest] = name.split("_").slice(2);
    return name.startsWith("lampwork_tile_") ? `Tile ${rows}×${vectors} (${[dtype, ...rest].join(" ")})` : name;
  };
  fill(
    "languages",
    languages.map((name) =>
      tab(title(name), name === language, () => {
        state.language = name;
        showListing();
      }),
    ),
  );
  fill(
    "listing",
    language
      ? data.listings[row.listings[language]]
      : row.kind === "torch"
        ? `PyTorch runs this: ${row.reason}.`
        : `This block runs as one, in ${row.name}.`,
  );
  $("listing").classList.toggle("wraps", !["Assembly", "LLVM IR"].includes(language));
  $("listing").scrollTo(0, 0);
}
