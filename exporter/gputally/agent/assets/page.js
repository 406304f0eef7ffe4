"use strict";
// Tenants choose most of the text here, so it only ever becomes a text node or a title.

const REFRESH_MS = 2000;
const GIB = 2 ** 30;
// As in cli/views/rows.py.
const IDLE_BELOW = 0.01;
const CARD_FULL_ABOVE = 0.9;
const WORTH_A_ROW = GIB / 4;
const UNREMARKABLE_THROTTLING = ["app-clocks", "display-clocks", "sync-boost"];
const PALETTE = [
  "#4c8be8", "#e8933a", "#35ab8b", "#a779e0", "#e0679b",
  "#93b23c", "#3fb4d1", "#b88560", "#d6b92e", "#7580c9",
];
const NO_TENANT = "#8b94a1";
const colours = new Map();

function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat().filter(Boolean));
  return made;
}

function styled(made, styles) {
  for (const [name, value] of Object.entries(styles)) made.style.setProperty(name, value);
  return made;
}

function colourOf(tenant) {
  if (!colours.has(tenant)) colours.set(tenant, PALETTE[colours.size % PALETTE.length]);
  return colours.get(tenant);
}

const gib = (bytes) => (bytes === null ? "?" : (bytes / GIB).toFixed(1));
const cards = (ratio) => (ratio === null ? "?" : ratio.toFixed(2));
const percent = (part, whole) => `${whole ? Math.min(100, (100 * part) / whole) : 0}%`;
const tag = (text, mood) => element(`span.tag.${mood}`, text);
const swatch = (colour) => styled(element("span.swatch"), { "--colour": colour });
const distinct = (values) => [...new Set(values)];

// A sum is unknown if any part is.
function total(parts, field) {
  const values = parts.map((each) => each[field]);
  return values.includes(null) ? null : values.reduce((sum, each) => sum + each, 0);
}

function grouped(items, key) {
  const groups = new Map();
  for (const each of items) groups.set(key(each), [...(groups.get(key(each)) ?? []), each]);
  return [...groups.values()];
}

function usage(containers) {
  return {
    used: total(containers, "memory_used_bytes"),
    given: total(containers, "memory_allocated_bytes"),
    busy: total(containers, "compute_ratio"),
    held: total(containers, "allocated_ratio"),
    estimated: containers.some((each) => each.compute_source === "estimate"),
    squatter: containers.some((each) => each.unallocated),
  };
}

// A pod's containers count as one, since a sidecar may use what another was given.
function occupants(card) {
  const pods = grouped(card.containers, (each) => each.uid + each.mig_uuid).map((containers) => {
    const [{ namespace, pod, identity, mig_uuid, mig_profile }] = containers;
    return {
      ...usage(containers),
      name: `${namespace}/${pod}`,
      colour: colourOf(identity.tenant),
      mig: mig_uuid,
      details: [mig_profile, identity.user],
      processes: containers.flatMap((each) => each.processes ?? []),
    };
  });
  const others = card.others
    .filter((each) => each.memory_used_bytes > WORTH_A_ROW || (each.owner === "host" && each.processes.length))
    .map(({ owner, memory_used_bytes, compute_ratio, processes }) => ({
      name: `(${owner})`,
      colour: NO_TENANT,
      used: memory_used_bytes,
      given: 0,
      busy: processes.length ? compute_ratio : null,
      held: 0,
      details: [],
      processes,
    }));
  // By name, so that nothing jumps about between refreshes.
  return [...pods.sort((a, b) => a.name.localeCompare(b.name)), ...others];
}

function segment(colour, part, whole, title = "") {
  const made = styled(element("div.segment"), { "--colour": colour, width: percent(part, whole) });
  return Object.assign(made, { title });
}

function segments(owners, whole) {
  return owners
    .filter((each) => each.used)
    .map((each) => segment(each.colour, each.used, whole, `${each.name}: ${gib(each.used)} GiB`));
}

function cardBar(card, owners) {
  if (!card.instances.length) return element("div.bar", segments(owners, card.memory_total_bytes));
  const instances = card.instances.map((each) => {
    const inside = owners.filter((owner) => owner.mig === each.mig_uuid);
    const free = each.allocated_ratio === 0 && !inside.length;
    const made = element(
      `div.bar.instance${free ? ".free" : ""}`,
      segments(inside, each.memory_total_bytes),
      element("span", free ? `free ${each.mig_profile.split(".")[0]}` : each.mig_profile),
    );
    made.title = `${each.mig_profile} ${each.mig_uuid}`;
    return styled(made, { width: percent(each.size_ratio, 1) });
  });
  return element("div.bar.mig", instances);
}

function notes({ squatter, used, given, busy, held }) {
  return [
    squatter && tag("squatter", "bad"),
    given > 0 && used > given && tag("over", "bad"),
    busy !== null && busy < IDLE_BELOW * held && tag("idle", "warn"),
  ];
}

function against(used, held, isHeld) {
  return element("td.figure", used, element("span.muted", ` / ${isHeld ? held : "–"}`));
}

const memoryCell = (row) => against(gib(row.used), gib(row.given), row.given !== 0);

function computeCell(row) {
  const mark = row.estimated && row.busy !== null ? "~" : "";
  return against(mark + cards(row.busy), cards(row.held), row.held !== 0);
}

function table(headings, rows) {
  const head = element("tr", headings.map((each, n) => element(!n ? "th" : each ? "th.figure" : "th.meter", each)));
  return element("table", element("thead", head), element("tbody", rows));
}

function occupantRow(owner) {
  const details = [...owner.details, ...distinct(owner.processes.map((each) => each.name)).slice(0, 3)];
  const name = element(
    "td",
    swatch(owner.colour),
    element("bdi", owner.name),
    notes(owner),
    element("bdi.details", details.filter(Boolean).join(" · ")),
  );
  return element("tr", name, memoryCell(owner), computeCell(owner));
}

function cardPanel(card) {
  const owners = occupants(card);
  const { memory_used_bytes: used, memory_total_bytes: size } = card;
  const readings = [
    `${gib(used)} of ${gib(size)} GiB`,
    card.compute_ratio === null ? "compute unknown" : `${Math.round(100 * card.compute_ratio)}% busy`,
    card.power_watts !== null && `${Math.round(card.power_watts)} W`,
    card.temperature_celsius !== null && `${card.temperature_celsius} °C`,
  ];
  const slowed = Object.keys(card.throttled).filter(
    (why) => card.throttled[why] && !UNREMARKABLE_THROTTLING.includes(why),
  );
  const heading = element(
    "div.heading",
    element("h3", `GPU ${card.gpu}`),
    element("span.muted", card.model),
    tag(card.sharing, "muted"),
    card.up === false && tag("lost", "bad"),
    size && used > CARD_FULL_ABOVE * size && tag("nearly full", "warn"),
    slowed.map((why) => tag(why, "warn")),
    Object.entries(card.xid_errors).map(([xid, count]) => tag(`Xid ${xid} ×${count}`, "bad")),
  );
  heading.title = card.gpu_uuid;
  return element(
    "article.panel.card",
    heading,
    cardBar(card, owners),
    element("p.muted.small", readings.filter(Boolean).join(" · ")),
    card.problem && element("p.notice.bad", card.problem),
    owners.length ? table(["", "Memory", "Compute"], owners.map(occupantRow)) : element("p.muted", "No pods."),
  );
}

function nodeSection(node) {
  const down = node.sources.filter((each) => !each.up);
  const sampled = node.taken_at === null ? "no sample yet" : `sampled ${new Date(1000 * node.taken_at).toLocaleTimeString()}`;
  const heading = element(
    "div.heading",
    element("h2", node.node),
    node.sources.map(({ source, up }) => tag(`${source} ${up ? "up" : "down"}`, up ? "good" : "bad")),
    element("span.muted.small.last", node.driver_version && `driver ${node.driver_version} · `, sampled),
  );
  return element(
    "section.node",
    heading,
    node.driver_released && element("p.notice.warn", "The agent has let go of the driver, so use is unknown for now."),
    down.map((each) => element("p.notice.bad", `${each.source}: ${each.problem}`)),
    node.counters.problem && element("p.notice.bad", `ledger: ${node.counters.problem}`),
    !node.cards.length && element("p.notice.warn", "No recent sample of any card."),
    element("div.grid", node.cards.map(cardPanel)),
  );
}

function tenantsSection(nodes) {
  const containers = nodes.flatMap((node) => node.cards.flatMap((card) => card.containers));
  const tenants = grouped(containers, (each) => each.identity.tenant)
    .map((own) => ({ ...usage(own), name: own[0].identity.tenant, pods: distinct(own.map((each) => each.uid)).length }))
    .sort((a, b) => b.held - a.held || a.name.localeCompare(b.name));
  const rows = tenants.map((each) => {
    const colour = colourOf(each.name);
    const meter = (used, held) =>
      element("td.meter", used !== null && held > 0 && element("div.bar", segment(colour, used, Math.max(used, held))));
    return element(
      "tr",
      element("td", swatch(colour), element("bdi", each.name), notes(each)),
      element("td.figure", String(each.pods)),
      memoryCell(each),
      meter(each.used, each.given),
      computeCell(each),
      meter(each.busy, each.held),
    );
  });
  const headings = ["Tenant", "Pods", "Memory", "", "Compute", ""];
  return rows.length && element("section.panel.tenants", table(headings, rows));
}

async function refresh() {
  const outage = document.getElementById("outage");
  try {
    // Relative, for the pod proxy; and without the user and password, which fetch refuses.
    const base = location.origin + location.pathname.replace(/\/?$/, "/");
    const response = await fetch(`${base}api/v1/snapshot`, { cache: "no-store", signal: AbortSignal.timeout(10000) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    const { nodes } = await response.json();
    const main = document.querySelector("main");
    // Someone who is copying a pod's name keeps their selection.
    const selection = getSelection();
    if (selection.isCollapsed || !main.contains(selection.anchorNode)) {
      main.replaceChildren(...[tenantsSection(nodes), ...nodes.map(nodeSection)].filter(Boolean));
    }
    document.title = nodes.length === 1 ? `${nodes[0].node} · gputally` : "gputally";
    outage.hidden = true;
  } catch (error) {
    outage.textContent = `The agent does not answer (${error.message}). These figures are out of date; still trying.`;
    outage.hidden = false;
  }
  document.body.classList.toggle("stale", !outage.hidden);
  setTimeout(refresh, REFRESH_MS);
}

refresh();
