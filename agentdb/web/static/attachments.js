// Images are shown. Anything else is only ever saved, so that the browser never runs it.

import { api, DATA } from "./api.js";
import { fill, h } from "./dom.js";
import { count } from "./format.js";
import { block, folded, note, problem, save } from "./parts.js";

const IMAGE_TYPES = new Set(["image/png", "image/jpeg", "image/gif", "image/webp"]);

/** `key` is that of the part of the page which has them. */
export const attachments = (items, key = "") =>
  (items ?? []).map((item, n) => attachment(item, `${key} attachment ${n} ${item.name}`));

function attachment(item, key) {
  const label = `${item.name || "An attachment"} (${item.media_type}, ${count(item.size)} bytes)`;
  if (!item.digest) return folded(key, label, () => block("", item.text));
  if (DATA.shared) return note(`${label} is not in this page.`);
  const figure = h("figure");
  const fetched = () => api("attachment", { digest: item.digest }).then(({ base64 }) => base64);
  const failed = (error) => figure.append(problem(error));
  const bytesOf = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
  const onclick = () => fetched().then((data) => save(item.name || "attachment", bytesOf(data)), failed);
  fill(figure, h("figcaption", label, " ", h("button.more", { onclick }, "Save")));
  if (IMAGE_TYPES.has(item.media_type)) {
    const show = (data) => figure.prepend(h("img", { alt: label, src: `data:${item.media_type};base64,${data}` }));
    fetched().then(show, failed);
  }
  return figure;
}
