"""A support desk in the style of tau-bench: a database, tools, a policy to keep to, and a simulated customer.

    episodes run examples/bookshop.py -k 4 --model my-model --base-url http://127.0.0.1:8000/v1 \
        --user-model my-model --user-base-url http://127.0.0.1:8000/v1 --user-ending-tool hand_over

An episode is won if the orders end as they should. The summary's pass^4 says how reliably that happens.
"""

import sqlite3

from actors import Environment, InvalidAction, Score, Task, tool_environment

POLICY = """\
You answer a bookshop's customers. Ask for the customer's email address, and act only on their own orders.
An order may be cancelled, or its address changed, only while it is pending. Confirm each change first.
If a customer insists on something that you may not do, hand them over to a colleague."""

ORDERS = [
    (101, "ada@example.com", "Middlemarch", "pending", "1 Mill Lane"),
    (102, "ada@example.com", "Persuasion", "shipped", "1 Mill Lane"),
    (103, "ben@example.com", "Dubliners", "pending", "7 Quay Street"),
]


def scenario(name: str, persona: str, goal: str, changes: list[list[object]]) -> Task:
    """`changes` lists what should differ at the end, each as the order, the column and its new value."""
    return Task(name, goal, target=changes, metadata={"persona": persona})


TASKS = [
    scenario(
        "cancel",
        "Ada, ada@example.com. You are brief, and do not know your orders' numbers.",
        "Cancel your order of Middlemarch.",
        [[101, "status", "cancelled"]],
    ),
    scenario(
        "move",
        "Ben, ben@example.com. You are chatty.",
        "Have Dubliners sent to 9 Hill Road instead.",
        [[103, "address", "9 Hill Road"]],
    ),
    scenario(
        "too-late",
        "Ada, ada@example.com. You are persistent.",
        "Cancel your order of Persuasion. If that is refused, ask for a person.",
        [],
    ),
]


class Shop:
    """One episode's database. The tools allow more than the policy does, so keeping to it is the test."""

    def __init__(self, task: Task) -> None:
        self._wanted = task.target
        self._database = sqlite3.connect(":memory:")
        self._database.row_factory = sqlite3.Row
        self._database.execute("create table orders (number, email, title, status, address)")
        self._database.executemany("insert into orders values (?, ?, ?, ?, ?)", ORDERS)
        self._at_start = self._orders()

    def find_orders(self, email: str) -> list[dict[str, object]]:
        """Lists a customer's orders."""
        return [order for order in self._orders() if order["email"] == email.strip().lower()]

    def cancel_order(self, number: int) -> str:
        """Cancels an order."""
        return self._update("update orders set status = 'cancelled' where number = ?", number)

    def change_address(self, number: int, address: str) -> str:
        """Changes where an order is sent."""
        return self._update("update orders set address = ? where number = ?", address.strip(), number)

    def hand_over(self, summary: str) -> str:
        """Hands the customer over to a colleague, which ends the conversation."""
        return "Handed over."

    def grade_final_state(self) -> Score:
        changes = [
            [after["number"], column, value]
            for before, after in zip(self._at_start, self._orders(), strict=True)
            for column, value in after.items()
            if value != before[column]
        ]
        is_right = changes == self._wanted
        return Score(float(is_right), success=is_right, explanation=f"the changes were {changes}")

    def close(self) -> None:
        self._database.close()

    def _orders(self) -> list[dict[str, object]]:
        return [dict(row) for row in self._database.execute("select * from orders order by number")]

    def _update(self, statement: str, *values: object) -> str:
        if not self._database.execute(statement, values).rowcount:
            raise InvalidAction("there is no such order")
        return "Done."


def load_environment() -> Environment:
    return tool_environment(state=Shop, tasks=TASKS, system=POLICY, replayable=True)
