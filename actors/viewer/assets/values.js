// Views of the values in a record: text, data, images and an environment's pictures.

import { h } from "./dom.js";
import { asText, isImageData, isRecord } from "./format.js";
import { definitionList, fold, shortened, warnings } from "./widgets.js";

const LONGEST_ON_ONE_LINE = 100;

function isLostImage(value) {
  return typeof value === "string" && /^image:[0-9a-f]{64}\.\w+$/.test(value);
}

/** The address of an image, or of a message's image part. Null for any other value. */
function imageUrlOf(value) {
  if (isImageData(value) || isLostImage(value)) return value;
  if (!["image_url", "input_image"].includes(value?.type)) return null;
  const url = value.image_url?.url ?? value.image_url;
  return typeof url === "string" ? url : null;
}

function imageView(url) {
  if (isImageData(url)) return h("img.image", { src: url, alt: "An image in the episode" });
  if (isLostImage(url))
    return h("p.caution", `The image ${url.slice("image:".length)} is missing or damaged.`);
  if (url.startsWith("data:")) return h("p.dim", "An image of a kind that is not shown.");
  return h("p.dim", `An image, not loaded: ${url.slice(0, 2000)}`);
}

/** The images at any depth of a value. */
export function imagesIn(value) {
  const url = imageUrlOf(value);
  if (url) return [imageView(url)];
  return value != null && typeof value === "object" ? Object.values(value).flatMap(imagesIn) : [];
}

/** Text exactly as it is, in a font that keeps its columns. */
export function verbatim(text) {
  return shortened(h("pre", text), text);
}

export function isMessage(value) {
  return typeof value?.role === "string" && ("content" in value || "tool_calls" in value);
}

export function isChat(value) {
  return Array.isArray(value) && value.length > 0 && value.every(isMessage);
}

/** Any value. An object is shown field by field, so that a board or code in it keeps its lines. */
export function valueView(value) {
  if (value == null) return null;
  if (imageUrlOf(value)) return imageView(imageUrlOf(value));
  if (isChat([value].flat())) return [value].flat().map(rawMessage);
  if (Array.isArray(value) && value.some(imageUrlOf))
    return value.map((part) => valueView(part?.text ?? part));
  if (!isRecord(value) || Object.keys(value).length === 0) return dataView(value);
  const fields = Object.entries(value).map(([name, item]) => [name, dataView(item)]);
  return h("div.fields-of-value", definitionList(fields));
}

export function dataView(value) {
  const indent = asText(value).length > LONGEST_ON_ONE_LINE && !isListOfNumbers(value) ? 2 : 0;
  return [verbatim(asText(value, indent)), imagesIn(value)];
}

function isListOfNumbers(value) {
  return Array.isArray(value) && value.flat().every((item) => typeof item === "number");
}

/** A chat message with nothing rendered, as the model saw or wrote it. */
function rawMessage({ role, content, tool_calls: calls }) {
  const partView = (part) => valueView(part?.text ?? part);
  const callView = (call) =>
    verbatim(`${asText(call?.function?.name)}(${asText(call?.function?.arguments ?? "")})`);
  return h(
    "div.message.raw",
    { "data-role": role },
    h("div.speaker", role),
    [content || []].flat().map(partView),
    Array.isArray(calls) && calls.map(callView),
  );
}

export function pictureView(picture) {
  if (picture.problem) return warnings([picture.problem]);
  if (picture.image) return h("img.picture", { src: picture.image, alt: "The environment's state" });
  return h("pre.picture", picture.text);
}

/** An environment's picture with the observation in a fold, or else the observation itself. */
export function stateView(observation, picture) {
  if (!picture || picture.problem) return [picture && pictureView(picture), valueView(observation)];
  const objective = typeof observation?.objective === "string" && h("p.dim", observation.objective);
  return [pictureView(picture), objective, fold("Observation", valueView(observation))];
}
