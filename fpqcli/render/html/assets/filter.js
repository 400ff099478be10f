// What is typed into a filter.

/** Every word must occur, in any letter case. `*` is any text, and `-word` must not occur. */
export function matcher(text) {
  const tests = text
    .toLowerCase()
    .split(/\s+/)
    .filter(Boolean)
    .map((word) => {
      const isNegated = word.length > 1 && word.startsWith("-");
      const pieces = word.slice(Number(isNegated)).split("*");
      return (name) => {
        let from = 0;
        const occurs = pieces.every((piece) => {
          const at = name.indexOf(piece, from);
          from = at + piece.length;
          return at >= 0;
        });
        return occurs !== isNegated;
      };
    });
  return (name) => {
    const lower = name.toLowerCase();
    return tests.every((test) => test(lower));
  };
}
