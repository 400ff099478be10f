// The page's address, which names a tensor, its format and a block, so that it can be shared.

import { positions, report, textAt } from "./data.js";

const caseAt = (position) => report.cases[report.table.case[position]];

export function addressOf(position, block) {
  const fields = new URLSearchParams({ tensor: textAt("name", position), as: caseAt(position) });
  if (block !== undefined) fields.set("block", block);
  return `#${fields}`;
}

/** The row and block that the address names, with a notice if the report has no such thing. */
export function addressed() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const [name, label, block] = ["tensor", "as", "block"].map((key) => fields.get(key));
  if (name === null) return {};
  const rows = positions.filter((p) => textAt("name", p) === name);
  if (!rows.length) return { notice: `The address names ${name}, which is not on this page.` };
  const position = rows.find((p) => label === null || caseAt(p) === label);
  if (position !== undefined) return { position, block: block ?? undefined };
  const notice = `This page does not have this tensor as ${label}, so this is ${caseAt(rows[0])}.`;
  return { position: rows[0], notice };
}
