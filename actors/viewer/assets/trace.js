// What an agent did inside its turns: its conversations, and how its program ended.

function conversationView({ title, parts, tools, reasoning }, isOpen) {
  const partView = (part, index) =>
    typeof part === "number"
      ? h("p.dim", `${plural(part, "message")} as above`)
      : [reasoning[index] && collapsible("Reasoning", h("div.text", reasoning[index])), messageBubble(part)];
  const view = collapsible(title, tools.length > 0 && h("p.dim", `Tools: ${tools.join(", ")}`), h("div.conversation", parts.map(partView)));
  view.open = isOpen;
  return view;
}

function programView({ step, exit_status: status, stdout, stderr }) {
  const ending = status == null ? "was stopped" : status < 0 ? `was killed by signal ${-status}` : `exited with status ${status}`;
  const output = (title, text) => text && [h("h3", title), h("pre", text)];
  const view = collapsible(`In step ${step}, the program ${ending}`, output("End of standard output", stdout), output("End of standard error", stderr));
  view.open = status !== 0;
  return view;
}

/** The conversation with the most calls is open, as that is usually the one that did the work. */
function traceCard({ conversations, episode }) {
  if (!episode.trace) return null;
  const most = Math.max(...conversations.map(({ calls }) => calls));
  const main = conversations.find(({ calls }) => calls === most);
  return card("Inside the policy", conversations.map((each) => conversationView(each, each === main)), episode.trace.programs.map(programView));
}
