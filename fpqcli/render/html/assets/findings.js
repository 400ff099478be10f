// Findings and skipped tensors: a line for each group, which opens to list its members.

import { commas, counted, el, section } from "./dom.js";
import { nameLink, report } from "./data.js";

const MEMBERS_AT_ONCE = 20;
const SEVERITIES = { error: "error", warning: "warning", info: "note" };

const severityBadge = (severity) => el(`span.badge.${severity}`, SEVERITIES[severity]);
const commandLine = ({ command }) => (command ? el("code.command", command) : null);
const listedCount = (groups) => groups.reduce((sum, group) => sum + group.items.length, 0);

function unlisted(count) {
  return count > 0 && el("p.capped", `${commas(count)} more are not on this page. --json has all.`);
}

function sentence({ name, position, message, shortfall }) {
  const gap = shortfall && [" ", el("b.shortfall", shortfall)];
  return [name != null && [nameLink(position, name), message && ": "], message, gap];
}

const member = (item) => el("li", sentence(item), commandLine(item));

function disclosure(group, heading, isOpen) {
  const list = el("ul");
  const more = el("button", { onclick: () => extend(10 * MEMBERS_AT_ONCE) });
  function extend(count) {
    const shown = list.childElementCount;
    list.append(...group.items.slice(shown, shown + count).map(member));
    const left = group.items.length - list.childElementCount;
    more.textContent = `Show more (${commas(left)} left)`;
    more.hidden = !left;
  }
  const ontoggle = () =>
    list.childElementCount || extend(isOpen && group.count > 8 ? 5 : MEMBERS_AT_ONCE);
  const rest = unlisted(group.count - group.items.length);
  const attributes = { ontoggle, open: isOpen ? "" : null };
  if (isOpen) ontoggle();
  return el("details.group", attributes, el("summary.line", heading), list, more, rest);
}

function findingGroup(group, n) {
  const [first] = group.items;
  const kind = [severityBadge(group.severity), el("code", group.code)];
  if (group.count === 1) {
    return el(
      "div.group",
      el("div.line", kind, el("span.gist", sentence(first), commandLine(first))),
    );
  }
  const sample = el("span.sample", sentence({ ...first, position: null }));
  const heading = [kind, el("span.gist", sample), el("span.soft", counted(group.count, "finding"))];
  return disclosure(group, heading, n === 0 && group.severity === "error");
}

function skippedGroup(group) {
  const count = el("span.soft", counted(group.count, "tensor"));
  return disclosure(group, [
    el("span.badge.info", "skipped"),
    el("span.gist", group.reason),
    count,
  ]);
}

export function findingsSection() {
  const { findings, skipped } = report;
  const beyond = ({ count, groups }) => count - groups.reduce((sum, g) => sum + g.count, 0);
  return section(
    "findings",
    "Findings",
    el("span.note", findings.count ? counted(findings.count, "finding") : "Nothing to report"),
    findings.count + skipped.count > 0 &&
      el(
        "div",
        findings.groups.map(findingGroup),
        unlisted(beyond(findings)),
        skipped.groups.map(skippedGroup),
        unlisted(beyond(skipped)),
      ),
  );
}

/** Those about the tensor that has these rows. */
export function findingsAbout(rows) {
  const { count, groups } = report.findings;
  const own = groups.flatMap(({ severity, code, items }) =>
    items
      .filter((item) => rows.includes(item.position))
      .map((item) => ({ severity, code, ...item })),
  );
  const items = own.map((item, n) => {
    const isRepeated = own.slice(n + 1).some(({ command }) => command === item.command);
    const kind = [severityBadge(item.severity), " ", el("code", item.code), " "];
    return el("li", kind, sentence({ ...item, name: null }), !isRepeated && commandLine(item));
  });
  if (listedCount(groups) < count) {
    items.push(el("li.note", "This tensor may have findings that the page had no room for."));
  }
  return items.length > 0 && el("ul.said", items);
}
