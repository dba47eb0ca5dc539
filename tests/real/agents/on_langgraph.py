import sys

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return f"sum={a + b}"


model = ChatOpenAI(model="gpt-4o").bind_tools([add])
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([add]))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")

# Asking for `messages` makes it stream.
events = graph.compile().stream({"messages": [("user", sys.argv[1])]}, stream_mode=["messages", "values"])
print([state for mode, state in events if mode == "values"][-1]["messages"][-1].content)
