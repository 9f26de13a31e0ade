"""A case, and a list of them."""

import json
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_serializer,
    model_validator,
)

from parity_lib.common.errors import suggest
from parity_lib.common.fingerprints import fingerprint_value

if TYPE_CHECKING:
    import pandas as pd

QuestionType = Literal["choice", "score", "yes_no"]
TYPE_NAMES = {"choice": "choice", "score": "score", "yes_no": "yes_no", "yesno": "yes_no", "noul": "yes_no"}
ROLES = ("system", "user", "assistant", "tool")
MOST_OPTIONS = 26
MOST_LAYA_OPTIONS = 63
"""laya needs no letters, but the evidence keeps whole only rows of fewer than 64 logits."""
LONGEST = 2**22
CHARACTERS_PER_TOKEN = 4
LONE_SURROGATE = re.compile("[\ud800-\udfff]")
NOT_FOR_TEMPLATES = (
    "conversation", "messages", "tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict",
    "return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens",
)  # fmt: skip


def _for_a_template(arguments: dict[str, Any]) -> dict[str, Any]:
    if name := next((name for name in arguments if name in NOT_FOR_TEMPLATES), None):
        raise ValueError(f'"{name}" is not an argument of the template, and parity sets it itself; remove it')
    return arguments


TemplateArguments = Annotated[dict[str, JsonValue], AfterValidator(_for_a_template)]
Ids = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class Message(BaseModel):
    """One turn of a chat. Further keys, such as `tool_calls`, go to the chat template as they are."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    role: str
    content: str | list[dict[str, Any]] | None = None
    _order: tuple[str, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _remember_order(cls, given: Any, validate: Any) -> Any:
        message = validate(given)
        if isinstance(given, dict):
            message._order = tuple(given)
        return message

    @model_serializer(mode="wrap")
    def _in_order(self, serialize: Any) -> dict[str, Any]:
        """A template may write a whole turn out as JSON."""
        fields = serialize(self)
        return {key: fields[key] for key in self._order if key in fields} | fields

    @field_validator("role")
    @classmethod
    def _usual_spelling(cls, role: str) -> str:
        """A template knows "user", and would pass over a turn of "User"."""
        return usual if (usual := role.strip().lower()) in ROLES else role


class Case(BaseModel):
    """One input: a prompt, a chat, token ids, or a question about a state."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    id: str
    prompt: str | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    ids: Ids | None = None
    question: str | None = None
    state: str | None = None
    type: QuestionType | None = None
    options: list[str] | None = None
    length: Annotated[int, Field(gt=1, le=LONGEST)] | None = None
    """Repeat or cut the prompt to exactly this many tokens, whatever the tokenizer."""
    decode: bool | None = None
    """Whether the candidate generates from this case. By default it does from all but questions."""
    text_pair: str | None = None
    """The second text of a pair, as a cross-encoder takes it."""
    token_type_ids: Ids | None = None
    """The segment of each of `ids`."""
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: TemplateArguments | None = None
    laya: dict[str, Any] | None = None
    """The question as it was written for laya, which also reads the descriptions of its options."""
    grammar: Any = None
    regex: Any = None
    ebnf: Any = None
    """One of these three constrains its output. Only the grammar notebook reads them, and checks their form."""

    @field_validator("type", mode="before")
    @classmethod
    def _type_name(cls, value: Any) -> Any:
        if value is None:
            return None
        name = re.sub(r"[\s/-]+", "_", str(value).strip().lower())
        if name not in TYPE_NAMES:
            raise ValueError(f'"{value}" is not a type of question; {suggest(name, set(TYPE_NAMES.values()))}')
        return TYPE_NAMES[name]

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        given = [name for name in ("prompt", "messages", "ids", "question") if getattr(self, name) is not None]
        if not given:
            raise ValueError('a case needs one of "prompt", "messages", "ids" and "question"')
        if len(given) > 1:
            raise ValueError(f'a case has one input, and this has both "{given[0]}" and "{given[1]}"')
        if LONE_SURROGATE.search("".join([self.id, self.text, *self.choices, self.structure])):
            raise ValueError("its text holds half of a surrogate pair, as when an emoji is cut in two; remove it")
        if self.length is not None and self.prompt is None:
            raise ValueError('"length" applies only to a "prompt"')
        if self.text_pair is not None and (self.prompt is None or self.length is not None):
            raise ValueError('"text_pair" applies only to a "prompt" that has no "length"')
        if self.token_type_ids is not None and len(self.token_type_ids) != len(self.ids or []):
            raise ValueError(
                f'it has {len(self.ids or [])} "ids" and {len(self.token_type_ids)} "token_type_ids"; give one for each'
            )
        if self.question is not None:
            self._check_options()
        elif self.options is not None or self.state is not None:
            raise ValueError(f'"{"options" if self.options is not None else "state"}" needs a "question" beside it')
        return self

    def _check_options(self) -> None:
        count = len(self.choices)
        if self.options is None and self.type != "yes_no":
            raise ValueError('a question needs "options", or the type yes_no')
        if self.type == "yes_no" and [option.lower() for option in self.choices] not in (["yes", "no"], ["no", "yes"]):
            raise ValueError('the options of a yes_no question are Yes and No; for others use the type "choice"')
        if count < 2:
            raise ValueError(f'"options" has {count} {"entry" if count else "entries"}; a {self.kind} needs at least 2')
        if self.laya is not None and count > MOST_LAYA_OPTIONS:
            raise ValueError(f"it has {count} options, and the limit is {MOST_LAYA_OPTIONS}")
        if self.laya is None and count > MOST_OPTIONS:
            raise ValueError(f'"options" has {count} entries; each needs a letter, so the limit is {MOST_OPTIONS}')

    @property
    def kind(self) -> str:
        if self.question is not None:
            return self.type or "choice"
        return "text" if self.prompt is not None else "chat" if self.messages is not None else "ids"

    @property
    def choices(self) -> list[str]:
        if self.options is not None:
            return self.options
        return ["Yes", "No"] if self.kind == "yes_no" else []

    @property
    def text(self) -> str:
        if self.messages is not None:
            return "\n".join(f"{message.role}: {message.content}" for message in self.messages)
        if self.ids is not None:
            return " ".join(map(str, self.ids))
        return "\n\n".join(filter(None, [self.prompt, self.text_pair, self.state, self.question]))

    @property
    def is_templated(self) -> bool:
        """Whether it goes through the chat template of a causal model that has one."""
        return self.messages is not None or self.question is not None

    @property
    def template_arguments(self) -> dict[str, Any]:
        return (self.chat_template_kwargs or {}) | ({} if self.tools is None else {"tools": self.tools})

    def with_defaults(self, arguments: dict[str, Any]) -> Self:
        """With these template arguments, where it has none of its own by that name."""
        if not arguments:
            return self
        return self.model_copy(update={"chat_template_kwargs": arguments | (self.chat_template_kwargs or {})})

    @property
    def structure(self) -> str:
        """As JSON, the values that a template may write out key by key. Empty if it has none."""
        turns = [message.model_dump(exclude_none=True) for message in self.messages or [] if message.model_extra]
        arguments = sorted(self.template_arguments.items())
        return json.dumps([turns, arguments], ensure_ascii=False) if turns or arguments else ""

    @property
    def subject(self) -> str | None:
        """What a question is about. Questions about one text are one observation, whichever field holds it."""
        state = structured(self.state or "")
        return json.dumps(list(state.values())) if isinstance(state, dict) else self.state

    @property
    def size(self) -> float:
        """Roughly its tokens, before any tokenizer is known."""
        return self.length or (len(self.ids) if self.ids else len(self.text) / CHARACTERS_PER_TOKEN)


def structured(state: str) -> Any:
    """A state that was given as a list or an object, as that again; any other as it is."""
    with suppress(ValueError, RecursionError):
        value = json.loads(state) if state.startswith(("{", "[")) else None
        if value is not None and json.dumps(value, ensure_ascii=False) == state:
            return value
    return state


class Workload(BaseModel):
    name: str
    cases: list[Case]
    available: int
    """How many cases there were before `limit`."""
    chat_template_kwargs: dict[str, Any] = {}
    """The run's, for every case that does not set them itself."""
    notes: list[str] = []
    """What of the file was left aside, or could have been read another way."""
    as_chats: bool = False
    """Whether each text has been made a user's turn, for a candidate that takes nothing else."""

    @property
    def cases_as_run(self) -> list[Case]:
        return [case.with_defaults(self.chat_template_kwargs) for case in self.cases]

    @property
    def fingerprint(self) -> str:
        """Of the cases. A fingerprint sorts keys, so those whose order can reach the model go in as text too."""
        cases = [case.model_dump(exclude_none=True) for case in self.cases]
        return fingerprint_value(cases + [structure for case in self.cases if (structure := case.structure)])

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(
            {"case": case.id, "kind": case.kind, "text": case.text, "options": case.choices} for case in self.cases
        )

    def __repr__(self) -> str:
        return f"Workload({self.name!r}, {len(self.cases)} of {self.available} cases)"
