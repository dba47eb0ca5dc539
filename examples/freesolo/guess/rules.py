import re

RIGHT = "Right."


def hint(reply: str, secret: int) -> str:
    if not (numbers := re.findall(r"\d{1,9}", reply)):
        return "Reply with a number."
    guess = int(numbers[-1])
    return RIGHT if guess == secret else "Higher." if guess < secret else "Lower."
