"""`Tool`, and building one from a typed function."""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from actors.hooks.calling import call_hook
from protocol.errors import ConfigError, InvalidAction

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MAX_ERRORS_SHOWN = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Tool:
    """A tool that a model can call in a `tool_environment`.

    `Tool.of` builds one from a typed function. Use the constructor when you already have a JSON schema.

    Example:
        ```python
        from actors import Tool


        async def echo(arguments):
            return arguments["text"]


        schema = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
        tool = Tool(name="echo", description="Repeats text.", parameters=schema, call=echo)
        ```
    """

    name: str
    """The name that the model calls it by: 1 to 64 letters, digits, `_` or `-`."""
    description: str
    """What the model is told about it."""
    parameters: Mapping[str, Any]
    """The JSON schema of its arguments. They are not validated against it."""
    call: Callable[[dict[str, Any]], Awaitable[Any]]
    """An async function that takes the arguments as one dict. A result is sent as text, images or JSON."""
    timeout: float | None = None
    """Seconds for one call, in place of the environment's."""

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise ConfigError(
                f"a tool's name is 1 to 64 letters, digits, _ or -, not {self.name!r}; "
                "name it with Tool.of(function, name=...)"
            )
        if self.timeout is not None and not self.timeout > 0:
            raise ConfigError(f"a tool's timeout must be seconds above 0, not {self.timeout!r}")

    @classmethod
    def of(
        cls, function: Callable[..., Any], *, name: str | None = None, timeout: float | None = None
    ) -> "Tool":
        """Builds a tool from a typed function.

        The function's docstring is the description. Its annotations give the schema, and validate and convert
        the model's arguments.

        Args:
            function: An async or plain function. A plain one runs on a thread. Arguments that are fixed by
                `functools.partial` are hidden from the model.
            name: The tool's name. By default the function's.
            timeout: Seconds for one call, in place of the environment's.

        Returns:
            The tool.

        Raises:
            ConfigError: The name is invalid, or a parameter lacks a type that JSON can carry.

        Example:
            ```python
            from actors import Tool


            def in_stock(item: str) -> int:
                return {"bolt": 340}[item]


            tool = Tool.of(in_stock, name="stock", timeout=5)
            assert tool.parameters["required"] == ["item"]
            ```
        """
        if not callable(function):
            raise ConfigError(f"a tool is a function or a Tool, not {function!r:.80}")
        original = function.func if isinstance(function, functools.partial) else function
        name = name or str(getattr(original, "__name__", type(original).__name__))
        call = _ValidatedCall(function, name)
        description = inspect.getdoc(original) or ""
        return cls(name=name, description=description, parameters=call.schema, call=call, timeout=timeout)


class SandboxTool(Tool):
    """A tool that needs a sandbox, and has no effect outside it."""

    __slots__ = ()


class _ValidatedCall:
    """Validates a model's arguments against a function's annotations, then calls the function."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name, self.user_code = function, name, [function]
        self._parameters, self._model, self.schema = _inspect_parameters(function, name)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return _ValidatedCall, (self._function, self._name)  # A generated pydantic model does not pickle.

    async def __call__(self, arguments: dict[str, Any]) -> Any:
        from pydantic import ValidationError

        try:
            values = [value for _, value in self._model.model_validate(arguments)]
        except ValidationError as error:
            problems = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
            raise InvalidAction(f"bad arguments: {'; '.join(problems[:_MAX_ERRORS_SHOWN])}") from None
        given = list(zip(self._parameters, values, strict=True))
        positional = [value for each, value in given if each.kind is each.POSITIONAL_ONLY]
        keywords = {each.name: value for each, value in given[len(positional) :]}
        return await call_hook(functools.partial(self._function, *positional, **keywords))


def _inspect_parameters(
    function: Callable[..., Any], name: str
) -> tuple[list[inspect.Parameter], Any, dict[str, Any]]:
    """Returns the parameters that the model fills, their pydantic model, and its JSON schema."""
    from pydantic import ConfigDict, Field, PydanticUserError, create_model  # Slow to import.
    from pydantic.json_schema import GenerateJsonSchema

    class WithoutTitles(GenerateJsonSchema):  # Titles only repeat the names, and cost tokens.
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    try:
        signature = inspect.signature(function, eval_str=True)
    except (NameError, ValueError) as error:
        raise ConfigError(f"cannot read the signature of the tool {name}: {error}") from error
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    parameters = [each for each in signature.parameters.values() if each.name not in fixed]
    fields: dict[str, Any] = {}
    for index, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) or each.annotation is each.empty:
            raise ConfigError(f"the tool {name} takes `{each}`; give each parameter its own name and a type")
        # Use aliases, because pydantic reserves field names such as `json`, `schema` and `copy`.
        annotation = Annotated[each.annotation, Field(alias=each.name)]  # type: ignore[name-defined]
        fields[f"field_{index}"] = (annotation, ... if each.default is each.empty else each.default)
    try:
        model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        schema = model.model_json_schema(schema_generator=WithoutTitles)
    except PydanticUserError as error:
        raise ConfigError(
            f"the tool {name} takes a type that JSON cannot carry ({error.message.partition('. ')[0]}); "
            "use plain types, dataclasses or pydantic models, or fix that argument with functools.partial"
        ) from None
    del schema["title"]
    return parameters, model, schema
