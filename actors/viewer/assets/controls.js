// A person's controls, made from the action schema that a model would be given.

import { h, onKeys } from "./dom.js";
import { asText } from "./format.js";
import { field, select } from "./widgets.js";

const ARROWS = {
  left: { key: "ArrowLeft", sign: "←" },
  up: { key: "ArrowUp", sign: "↑" },
  down: { key: "ArrowDown", sign: "↓" },
  right: { key: "ArrowRight", sign: "→" },
};

/**
 * Returns the controls' `node`, and `onPlayed` to call once a move has been accepted. `player.queue` and
 * `player.send` take the text that a model would have answered with. Only the first keeps a move that is early.
 */
export function moveControls({ schema, fields }, player, signal) {
  const properties = Object.entries(schema?.properties ?? {}).map(([name, part]) => [
    name,
    resolved(part, schema),
  ]);
  if (properties.length === 0) return textForm(player);
  const [[name, first]] = properties;
  const choices =
    properties.length === 1 && (first.enum ?? (first.items && resolved(first.items, schema).enum));
  if (!choices) return schemaForm(properties, schema.required ?? [], fields, player);
  const play = (choice) => player.queue(JSON.stringify({ [name]: first.enum ? choice : [choice] }));
  return { node: moveButtons(choices, play, signal), onPlayed: () => {} };
}

/** Follows a schema's reference, or takes the first of its alternatives. */
function resolved(part, schema) {
  if (part.$ref) return schema.$defs?.[part.$ref.split("/").at(-1)] ?? part;
  return part.anyOf ? resolved(part.anyOf[0], schema) : part;
}

function moveButtons(choices, play, signal) {
  const arrowed = Object.keys(ARROWS).filter((choice) => choices.includes(choice));
  onKeys(signal, Object.fromEntries(arrowed.map((choice) => [ARROWS[choice].key, () => play(choice)])));
  function button(choice) {
    const sign = arrowed.includes(choice) && `${ARROWS[choice].sign} `;
    return h("button", { onclick: () => play(choice) }, sign, asText(choice));
  }
  const others = choices.filter((choice) => !arrowed.includes(choice));
  return h(
    "div.row",
    [...arrowed, ...others].map(button),
    arrowed.length > 0 && h("span.dim", "or use the arrow keys"),
  );
}

function moveForm(inputs, play) {
  function onsubmit(event) {
    event.preventDefault();
    play();
  }
  // A quick game answers between the two clicks of a double click, so the second would be the next move.
  const onclick = (event) => event.detail > 1 && event.preventDefault();
  return h("form.row.fields", { onsubmit }, inputs, h("button.primary", { onclick }, "Move"));
}

function textForm(player) {
  const input = h("input.wide", { required: true });
  const node = moveForm(field("Your move", input), () => player.send(input.value));
  return { node, onPlayed: () => node.reset() };
}

/** With `fields`, one field chooses the kind of action, and only the fields that it `uses` are shown. */
function schemaForm(properties, required, fields, player) {
  const inputs = properties.map(([name, part]) => {
    const control = controlFor(part);
    return { name, part, control, label: field(name, control) };
  });
  function showNeededFields() {
    const chosen = inputs.find(({ name }) => name === fields?.chooser)?.control.value;
    const used = chosen ? fields.uses[JSON.parse(chosen)] : [];
    for (const { name, control, label } of inputs) {
      control.required = required.includes(name) || used.includes(name);
      label.hidden = Boolean(fields) && !control.required;
      control.disabled = label.hidden;
    }
  }
  function play() {
    const given = inputs.filter(({ control }) => !control.disabled && control.value !== "");
    const entries = given.map(({ name, part, control }) => [name, valueFor(part, control.value)]);
    player.send(JSON.stringify(Object.fromEntries(entries)));
  }
  const node = moveForm(
    inputs.map(({ label }) => label),
    play,
  );
  node.addEventListener("change", showNeededFields);
  showNeededFields();
  function onPlayed() {
    node.reset();
    showNeededFields();
    if (node.contains(document.activeElement) || document.activeElement === document.body) {
      inputs[0].control.focus({ preventScroll: true });
    }
  }
  return { node, onPlayed };
}

function controlFor(part) {
  const choices = part.enum ?? (part.type === "boolean" && [true, false]);
  if (choices) {
    const options = choices.map((choice) => [JSON.stringify(choice), asText(choice)]);
    return select([["", "Choose…"], ...options], "", () => {});
  }
  if (part.type === "integer" || part.type === "number") {
    return h("input", {
      type: "number",
      min: part.minimum,
      max: part.maximum,
      step: part.type === "number" ? "any" : 1,
    });
  }
  return h("input.medium", { placeholder: part.type !== "string" && "JSON" });
}

function valueFor(part, text) {
  if (part.type === "string" && !part.enum) return text;
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}
