// Find, in a screen that was drawn again, the node that stands for one of the earlier drawing.

const keyOfPart = (node) => node.dataset?.key;
const shapeOfPart = (node) => `${node?.nodeName} ${node?.getAttribute?.("class")} ${node && keyOfPart(node)}`;

/** What an unkeyed node is known by among its siblings, the surest first. */
const LIKENESSES = [
  (node) => node.textContent,
  (node) => node.querySelector?.("[data-key]")?.dataset.key,
  (node) => shapeOfPart(node.firstChild),
  () => "its position",
];

/** If `node` is the third of its kind among `before`, the third of that kind among `after`. */
function atSamePosition(node, before, after, kindOf) {
  const kind = kindOf(node);
  const alike = (nodes) => [...nodes].filter((other) => kindOf(other) === kind);
  return kind === undefined ? undefined : alike(after)[alike(before).indexOf(node)];
}

/**
 * A node with a `data-key` is found wherever it has moved. Any other is looked for in its parent.
 * @param {Element} before
 * @param {Element} after
 * @returns {(node: any) => any} it gives nothing for a node that is gone
 */
export function counterparts(before, after) {
  const counterpartOf = (node) => {
    if (node === before) return after;
    if (!before.contains(node)) return undefined;
    if (keyOfPart(node) !== undefined) {
      const selector = `[data-key="${CSS.escape(keyOfPart(node))}"]`;
      return atSamePosition(node, before.querySelectorAll(selector), after.querySelectorAll(selector), keyOfPart);
    }
    const shaped = (parent) => [...(parent?.childNodes ?? [])].filter((n) => shapeOfPart(n) === shapeOfPart(node));
    const [siblings, candidates] = [shaped(node.parentNode), shaped(counterpartOf(node.parentNode))];
    if (siblings.length === 1 && candidates.length === 1) return candidates[0];
    for (const likeness of LIKENESSES) {
      const found = atSamePosition(node, siblings, candidates, likeness);
      if (found) return found;
    }
    return undefined;
  };
  return counterpartOf;
}
