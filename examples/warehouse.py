"""A tool environment: the model must look up stock and prices to answer.

episodes check examples/warehouse.py
episodes run examples/warehouse.py --model NAME --base-url http://127.0.0.1:8000/v1
"""

from actors import Environment, Matcher, Task, tool_environment

STOCK = {"bolt": 340, "hinge": 52, "latch": 17}
CENTS = {"bolt": 12, "hinge": 275, "latch": 640}


def in_stock(item: str) -> int:
    """How many of an item the warehouse holds."""
    if item not in STOCK:
        raise LookupError(f"no such item; there are {', '.join(STOCK)}")
    return STOCK[item]


async def price_list() -> dict[str, int]:
    """The price of each item, in cents."""
    return CENTS


def load_environment() -> Environment:
    tasks = [
        Task(item, f"What is our whole stock of the item {item!r} worth, in cents?", count * CENTS[item])
        for item, count in STOCK.items()
    ]
    return tool_environment([in_stock, price_list], tasks=tasks, scorer=Matcher("numeric"), replayable=True)
