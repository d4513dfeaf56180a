"""Converts between messages and token ids, with a model's tokenizer and configuration but without its weights."""

import hashlib
import re
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, islice
from os.path import commonprefix

from transformers import AutoTokenizer, GenerationConfig

from rljob_api import InputError
from rljob_api.base import Json
from rljob_api.inputs import Pretrained
from rljob_trainer.base.images import MARK, NAMED, marked
from rljob_trainer.base.types import Messages
from rljob_trainer.model_files.pretrained import load_config, loading, max_length_of
from rljob_trainer.model_files.vision import vision_of, why_blind
from rljob_trainer.text.chat_template import TEMPLATE_FAULTS, ChatTemplate
from rljob_trainer.text.dialect import ANSWERED, ASKED, CALLED, RESULT, THOUGHT, TOOLS, with_linked_calls
from rljob_trainer.text.image_tokens import ImageTokens
from rljob_trainer.text.literals import Literals
from rljob_trainer.text.thinking import TAGS

_EXCHANGE = [ASKED, ANSWERED]
_SYSTEM: Json = {"role": "system", "content": "Listen"}
# When only a prefix of a text is tokenized, its last _BOUNDARY_TOKENS tokens may differ from those of the whole text.
_BOUNDARY_TOKENS = 64
CHARACTERS_PER_TOKEN = 4  # Ordinary text averages about four characters for each token.
# _MARKER matches the markers of well-known chat templates.
_MARKER = re.compile(r"<[|｜][^\s<>]{1,40}[|｜]>|\[/?INST\]|<start_of_turn>")
_OPEN_THINKING = re.compile(rf"(?:{'|'.join(re.escape(tags.opening.strip()) for tags in TAGS)})\s*\Z")
# _WITHIN_A_TURN matches the tags that occur inside a turn, such as those for thinking and for tool calls.
_WITHIN_A_TURN = re.compile(r"think|^<\|?channel>|^<channel|^</?(?:tool|arg_|answer)", re.IGNORECASE)
# A model stops at any of the tokens in _ENDS_OF_CALLS to wait for a tool's result.
_ENDS_OF_CALLS = ("<|call|>", "<|tool_response>", "<|observation|>")
_OPENING_TOKENS = 16


class Renderer:
    """Turns messages into token ids with the model's chat template, and sampled ids into text."""

    def __init__(self, model: Pretrained, max_image_pixels: int | None = None) -> None:
        self.model = model
        self.max_image_pixels = max_image_pixels
        self.config = load_config(model)
        with loading(model) as files:
            self.tokenizer = AutoTokenizer.from_pretrained(files.tokenizer, **files.options)
            self.tokenizer.chat_template = model.chat_template or self.tokenizer.chat_template
            if not self.tokenizer.chat_template:
                advice = "Use its instruct version, or set chatTemplate."
                raise InputError(f"model {model.name} has no chat template. {advice}")
        self.files = files
        self.max_length = max_length_of(self.config)
        self.template = ChatTemplate(self.tokenizer, model.chat_template_kwargs or {})
        self.vision = vision_of(model, self.config, max_image_pixels)
        self.images = ImageTokens(self.vision, self.tokenizer, self._tokenize) if self.vision else None
        self.banned_ids = self.vision.reserved_ids if self.vision else ()  # The model must never sample these tokens.

    def render(
        self, messages: Messages, where: str, *, for_reply: bool = False, tools: list[Json] | None = None
    ) -> str:
        """Applies the chat template, and returns the text to pass to `encode`.

        Wherever a message spells a token that opens or ends a turn, the text contains a mark (see `literals.py`).
        """
        names = [name for each in messages if MARK in each["content"] for name in NAMED.findall(each["content"])]
        if names and not self.images:
            raise InputError(f"{where}: there is an image, and {why_blind(self.model, self.config)}.")
        try:
            if any(message["role"] == "tool" or "tool_calls" in message for message in messages):
                messages = with_linked_calls(messages)
            translated = [
                self.template.dialect.translate(self.literals.marked(self.as_read(each))) for each in messages
            ]
            text = self.template.apply(translated, for_reply, self.literals.marked(tools))
        except TEMPLATE_FAULTS as error:
            raise InputError(f"{where}: the chat template of {self.model.name} failed: {error}") from None
        if not text:
            raise InputError(f"{where}: the chat template of {self.model.name} wrote nothing.")
        if names and self.images and not (text := self.images.with_marks(text, names) or ""):
            raise InputError(
                f"{where}: the chat template of {self.model.name} does not write {self.images.placeholder} once for"
                " each image. Put the images into a user's message, or set model.chatTemplate."
            )
        return text

    def as_read(self, message: Json) -> Json:
        """Drops a final end token from an assistant's text, and puts the model's own thinking in <think> tags."""
        if message["role"] != "assistant":
            return message
        content = message["content"]
        if content.rstrip().endswith(self._end_texts):
            content = next(
                content.rstrip().removesuffix(end) for end in self._end_texts if content.rstrip().endswith(end)
            )
        return self.template.dialect.understood(message | {"content": content})

    def encode(self, texts: list[str]) -> list[list[int]]:
        pieces = list(map(self.literals.split, texts))
        firsts = self._tokenize([first for first, *_ in pieces])
        others = iter(self._tokenize_continuing([piece for _, *rest in pieces for piece in rest]))
        return [
            list(chain(ids, *islice(others, len(own) - 1))) if own[1:] else ids
            for ids, own in zip(firsts, pieces, strict=True)
        ]

    def encode_continuing(self, texts: list[str]) -> list[list[int]]:
        """Tokenizes texts that follow other tokens, so that the tokenizer adds no space before their first word."""
        pieces = list(map(self.literals.split, texts))
        encoded = iter(self._tokenize_continuing(list(chain.from_iterable(pieces))))
        return [list(chain.from_iterable(islice(encoded, len(own)))) for own in pieces]

    def encode_up_to(self, texts: list[str], limit: int, *, continuing: bool = False) -> list[list[int]]:
        """Tokenizes texts exactly up to `limit` tokens.

        A much longer text gets more than `limit` ids, but not all of its ids. Tokenizing takes hundreds of bytes of
        memory for each character, so a long text is tokenized in prefixes that double in length.
        """
        enough = 2 * limit + _BOUNDARY_TOKENS
        length = CHARACTERS_PER_TOKEN * enough
        encode = self.encode_continuing if continuing else self.encode
        encoded = encode([text[:length] for text in texts])
        for index, text in enumerate(texts):
            end = length
            while end < len(text) and len(encoded[index]) < enough:
                end *= 2
                (encoded[index],) = encode([text[:end]])
        return encoded

    def decode(self, ids: list[int]) -> str:
        """Decodes ids without the end and padding tokens. Other special tokens stay, because <think> may be special."""
        return self.spell([token for token in ids if token not in self._end_and_padding_ids])

    def spell(self, ids: list[int]) -> str:
        """Decodes ids, with a mark for each image. No mark can come from the tokens that a model has sampled."""
        chunks = self.images.chunks(ids) if self.images and min(ids, default=0) < 0 else [ids]
        decode = partial(self.tokenizer.decode, skip_special_tokens=False)
        return "".join(
            marked(each) if isinstance(each, str) else str(decode(each)).replace(MARK, "\ufffd") for each in chunks
        )

    def opening(self, prompt_ids: list[int]) -> str:
        """Returns the thinking tag that the template opens at the end of a prompt, or an empty text."""
        found = _OPEN_THINKING.search(self.spell(prompt_ids[-_OPENING_TOKENS:]))
        return found[0] if found else ""

    def has_markers(self, text: str) -> bool:
        """Returns whether a message already has a chat template's markers, while this model's template adds more."""
        return self._adds_markers and (bool(_MARKER.search(text)) or self.literals.are_in(text))

    @cached_property
    def literals(self) -> Literals:
        """Returns the tokens that open or end a turn, which are read as plain text inside a message.

        If the template adds no such tokens, the data must supply them, so the set has only those of images.
        """
        of_images = self.images.reserved if self.images else []
        if (
            self.template.try_apply([ASKED], True, None).removeprefix(self.tokenizer.bos_token or "").strip()
            == ASKED["content"]
        ):
            return Literals(of_images)
        called = [ASKED, CALLED, RESULT]
        examples = [[ASKED], [*_EXCHANGE, ASKED], [_SYSTEM, ASKED], called, [*called, ANSWERED, ASKED]]
        frame = "".join(
            self.template.example(each, for_reply=True, tools=tools) for each in examples for tools in (None, TOOLS)
        )
        frame += "".join([self.template.example(_EXCHANGE), *self.turn_ends.values(), self.tokenizer.bos_token or ""])
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values())
        of_turns = (
            token
            for token in added
            if token in frame and re.search(r"\W", token.strip()) and not _WITHIN_A_TURN.search(token)
        )
        return Literals({*of_turns, *of_images})

    def warnings(self) -> list[str]:
        ignored = [name for name in self.template.variables if name not in self.template.source]
        return [f"model.chatTemplateKwargs: the chat template has no variable {name}." for name in ignored]

    @cached_property
    def fingerprint(self) -> str:
        """Returns a digest that is equal only for renderers that produce the same token ids."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        parts = (rules, tokenizer.chat_template, tokenizer.special_tokens_map, self.max_length, self.template.variables)
        return hashlib.sha256(f"{parts!r}{self.template.date or ''}".encode()).hexdigest()

    @cached_property
    def stop_ids(self) -> list[int]:
        """Returns the ids of all tokens that end a turn, from the tokenizer, the configurations and the template."""
        found = [self.tokenizer.eos_token_id, getattr(self.config.get_text_config(), "eos_token_id", None)]
        with suppress(OSError):
            found.append(GenerationConfig.from_pretrained(self.files.model, revision=self.files.revision).eos_token_id)
        ids = {token for candidate in found for token in (candidate if isinstance(candidate, list) else [candidate])}
        ids |= set(self._ends_in_template(ids))
        return sorted(token for token in ids if token is not None and token < self.config.get_text_config().vocab_size)

    @cached_property
    def turn_ends(self) -> dict[int, str]:
        """Returns the text of each end-of-turn token that is an added token, and so is tokenized alike everywhere."""
        added = self.tokenizer.added_tokens_decoder
        return {token: added[token].content for token in self.stop_ids if token in added}

    def split_at_turn_ends(self, text: str) -> list[str]:
        """Splits a text before each end-of-turn token, so that the pieces' ids add up to the ids of the whole text."""
        ends = "|".join(map(re.escape, self.turn_ends.values()))
        return re.split(f"(?={ends})", text) if ends else [text]

    def choose_pad_for_scoring(self) -> None:
        """Chooses a padding token for a reward model.

        The score is read at the last token that is not padding, so the padding token must never end a text. The token
        must also have a row in the embedding, which a token that was added later may lack.
        """
        (exchange,) = self.encode([self.render(_EXCHANGE, "a test conversation")])
        embedded = range(self.config.get_text_config().vocab_size)
        if self.tokenizer.pad_token_id in (None, exchange[-1]) or self.tokenizer.pad_token_id not in embedded:
            added = self.tokenizer.added_tokens_decoder
            spare = (token for token in added if added[token].special and token in embedded)
            self.tokenizer.pad_token_id = next((token for token in spare if token not in exchange), None)
        self.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id

    @cached_property
    def _end_and_padding_ids(self) -> set[int]:
        return {*self.stop_ids, self.tokenizer.pad_token_id}

    @cached_property
    def _end_texts(self) -> tuple[str, ...]:
        return tuple(end for end in self.turn_ends.values() if end in self.literals.tokens)

    @cached_property
    def _adds_markers(self) -> bool:
        frame = self.template.example([ASKED], for_reply=True)
        return bool(_MARKER.search(frame)) or self.literals.are_in(frame)

    @cached_property
    def _line_break(self) -> list[int]:
        """Returns the ids of a line break, if the tokenizer adds a space before a text but none after a line break."""
        alone, word, both = self._tokenize(["\n", "x", "\nx"])
        return alone if both[: len(alone)] == alone and both != alone + word else []

    def _ends_in_template(self, configured: set[int | None]) -> list[int]:
        """Returns the ids with which the template closes a reply or hands over to a tool."""
        added = {token.content: number for number, token in self.tokenizer.added_tokens_decoder.items()}
        calling = self.template.example([ASKED, CALLED, RESULT], for_reply=True, tools=TOOLS)
        of_calls = [added[end] for end in _ENDS_OF_CALLS if end in added and end in calling]
        last, earlier = (
            self.template.example(messages).rpartition(ANSWERED["content"])[2].lstrip()
            for messages in (_EXCHANGE, [*_EXCHANGE, ASKED])
        )
        thinking = self.template.example([ASKED, ANSWERED | {"reasoning_content": THOUGHT}])
        mid_turn = thinking.partition(THOUGHT)[2].rpartition(ANSWERED["content"])[0]
        always, closing, within = self._tokenize([commonprefix([last, earlier]), last, mid_turn])
        closers = [token for token in closing if token not in within][:1]
        return of_calls + [token for token in closers if token in added.values() and not configured & set(always)]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        """Tokenizes texts without adding special tokens, because the template has already written any BOS token."""
        if self.images and any(MARK in text and NAMED.search(text) for text in texts):
            return list(map(self.images.encode, texts))
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return list(self.tokenizer(texts, **options).input_ids) if texts else []

    def _tokenize_continuing(self, texts: list[str]) -> list[list[int]]:
        if not texts or not (anchor := self._line_break):
            return self._tokenize(texts)
        anchored = self._tokenize([f"\n{text}" for text in texts])
        return [
            ids[len(anchor) :] if ids[: len(anchor)] == anchor else self._tokenize([text])[0]
            for text, ids in zip(texts, anchored, strict=True)
        ]
