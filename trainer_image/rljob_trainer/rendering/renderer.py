"""A model's tokenizer and configuration: everything about it that needs no weights."""

import hashlib
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property

from jinja2 import TemplateError
from transformers import AutoTokenizer, GenerationConfig

from rljob_api import InputError
from rljob_api.base import Json
from rljob_api.inputs import Pretrained
from rljob_trainer.rendering.pretrained import load_config, loading, max_length_of
from rljob_trainer.runs.pins import DATE_VARIABLE
from rljob_trainer.types import Messages

_EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Goodbye"}]
_BOUNDARY_TOKENS = 64  # at the end of a prefix, which may differ from the whole text's
_CHARACTERS_PER_TOKEN = 4
_MARKER = re.compile(r"<[|｜][^\s<>]{1,40}[|｜]>|\[/?INST\]|<start_of_turn>")  # of any well-known template
_OPEN_THINKING = re.compile(r"<think>\s*\Z")
_OPENING_TOKENS = 8
# What apply_chat_template takes for itself, and no template would see.
_NO_VARIABLES = {
    "tokenize",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
    "conversation",
    "messages",
}


class Renderer:
    """Turns messages into token ids with the model's chat template, and sampled ids into text."""

    def __init__(self, model: Pretrained) -> None:
        self.model = model
        self.config = load_config(model)
        with loading(model) as files:
            self.tokenizer = AutoTokenizer.from_pretrained(files.tokenizer, **files.options)
            self.tokenizer.chat_template = model.chat_template or self.tokenizer.chat_template
            if not self.tokenizer.chat_template:
                advice = "Use its instruct version, or set chatTemplate."
                raise InputError(f"model {model.name} has no chat template. {advice}")
        self._files = files
        self.max_length = max_length_of(self.config)
        self._variables = dict(model.chat_template_kwargs or {})
        date = self._variables.pop(DATE_VARIABLE, None)
        self._date = date if DATE_VARIABLE in str(self.tokenizer.chat_template) else None
        if reserved := self._variables.keys() & _NO_VARIABLES:
            raise InputError(f"model.chatTemplateKwargs: {min(reserved)} is no variable of a template. Remove it.")

    def render(
        self, messages: Messages, where: str, *, for_reply: bool = False, tools: list[Json] | None = None
    ) -> str:
        variables = self._variables | ({"tools": tools} if tools else {})
        try:
            if self._date:
                variables[DATE_VARIABLE] = datetime.fromisoformat(self._date).strftime
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=for_reply, **variables
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{where}: the chat template of {self.model.name} failed: {error}") from None
        if not text:
            raise InputError(f"{where}: the chat template of {self.model.name} wrote nothing.")
        return str(text)

    def encode(self, texts: list[str]) -> list[list[int]]:
        # The template has written any BOS token already.
        return list(
            self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).input_ids
        )

    def encode_up_to(self, texts: list[str], limit: int) -> list[list[int]]:
        """Exact for the first `limit` tokens. Of a text far longer than that, only some more follow.

        Tokenizing takes hundreds of bytes a character, so a long text is tried by prefixes that double.
        """
        enough = 2 * limit + _BOUNDARY_TOKENS
        length = _CHARACTERS_PER_TOKEN * enough
        encoded = self.encode([text[:length] for text in texts])
        for place, text in enumerate(texts):
            end = length
            while end < len(text) and len(encoded[place]) < enough:
                end *= 2
                (encoded[place],) = self.encode([text[:end]])
        return encoded

    def decode(self, ids: list[int]) -> str:
        """Without the end and padding tokens. Other special tokens stay, since <think> may be one."""
        return self.spell([token for token in ids if token not in self._unspoken])

    def spell(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def opening(self, prompt_ids: list[int]) -> str:
        """The <think> with which a template ends the prompt, if it does."""
        found = _OPEN_THINKING.search(self.spell(prompt_ids[-_OPENING_TOKENS:]))
        return found[0] if found else ""

    def has_markers(self, text: str) -> bool:
        """Whether a message looks as if it had been through a chat template already, and this one adds more."""
        return bool(self._markers) and (bool(_MARKER.search(text)) or any(marker in text for marker in self._markers))

    @cached_property
    def takes_tools(self) -> bool:
        return "tools" in str(self.tokenizer.chat_template)

    def warnings(self) -> list[str]:
        ignored = [name for name in self._variables if name not in str(self.tokenizer.chat_template)]
        return [f"model.chatTemplateKwargs: the chat template has no variable {name}." for name in ignored]

    @cached_property
    def fingerprint(self) -> str:
        """Equal only for renderers that give the same ids."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        parts = (rules, tokenizer.chat_template, tokenizer.special_tokens_map, self.max_length, self._variables)
        return hashlib.sha256(f"{parts!r}{self._date or ''}".encode()).hexdigest()

    @cached_property
    def stop_ids(self) -> list[int]:
        """Every token that ends a turn: the tokenizer's, the configurations', and the template's."""
        found = [self.tokenizer.eos_token_id, getattr(self.config.get_text_config(), "eos_token_id", None)]
        with suppress(OSError):
            found.append(
                GenerationConfig.from_pretrained(self._files.model, revision=self._files.revision).eos_token_id
            )
        closing = self.render(_EXCHANGE, "a trial").rpartition(_EXCHANGE[-1]["content"])[2].lstrip()
        if closing:
            found += [token for token in self.encode([closing])[0][:1] if token in self.tokenizer.added_tokens_decoder]
        ids = {token for candidate in found for token in (candidate if isinstance(candidate, list) else [candidate])}
        return sorted(token for token in ids if token is not None and token < self.config.get_text_config().vocab_size)

    @cached_property
    def turn_ends(self) -> dict[int, str]:
        """The stop ids with their texts, as far as no text around one changes how it is encoded."""
        added = self.tokenizer.added_tokens_decoder
        return {token: added[token].content for token in self.stop_ids if token in added}

    def split_at_turn_ends(self, text: str) -> list[str]:
        """Each piece but the first starts with one, so the pieces' ids add up to the whole text's."""
        ends = "|".join(map(re.escape, self.turn_ends.values()))
        return re.split(f"(?={ends})", text) if ends else [text]

    def choose_pad_for_scoring(self) -> None:
        """transformers reads a score at the last token that is not padding. So padding must never end a text.

        It must also have a row in the embedding, which a token that was added later may lack.
        """
        (exchange,) = self.encode([self.render(_EXCHANGE, "a trial")])
        embedded = range(self.config.get_text_config().vocab_size)
        if self.tokenizer.pad_token_id in (None, exchange[-1]) or self.tokenizer.pad_token_id not in embedded:
            added = self.tokenizer.added_tokens_decoder
            spare = (token for token in added if added[token].special and token in embedded)
            self.tokenizer.pad_token_id = next((token for token in spare if token not in exchange), None)
        self.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id

    @cached_property
    def _unspoken(self) -> set[int]:
        return {*self.stop_ids, self.tokenizer.pad_token_id}

    @cached_property
    def _markers(self) -> list[str]:
        """What the template puts around turns. Prompts may well speak of its tags for thinking and tools."""
        frame = self.render(_EXCHANGE[:1], "a trial", for_reply=True)
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        own = [marker for marker in added if marker in frame and not re.search("think|tool|answer", marker)]
        return own + _MARKER.findall(frame)
