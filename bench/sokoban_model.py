"""A stand-in model that always plays `up` in Sokoban.    python -m bench.sokoban_model DELAY"""

import sys

from bench.standin import Model, response, serve


class AlwaysUp(Model):
    def __init__(self, delay: float) -> None:
        super().__init__(delay)
        function = {"name": "interact_many", "arguments": '{"actions": ["up"]}'}
        message = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
        self._reply = response({"choices": [{"message": message, "finish_reason": "tool_calls"}]})


if __name__ == "__main__":
    serve(AlwaysUp(float(sys.argv[1])))
