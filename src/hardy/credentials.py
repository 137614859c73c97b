"""Telling a credential from a setting by its name and its value."""

import re
from collections.abc import Sequence
from typing import Any

from hardy.text import redact

HIDDEN = "***"
DIGEST_PREFIX = "trainer.digests."
"""Of the keys under which a stored config has the digests of hidden values."""

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:password|passwd|passphrase|secrets?|credentials?|authorization|apikey|webhook(?:_url)?"
    r"|connection_string|(?:api|access|secret|private|account|license|auth|wandb|storage_options)_key(?:_id)?)$"
)
_SECRET_SECTION = re.compile(r"(?:^|[._])(?:secrets|credentials)\.")
# In a language model's config most "tokens" are part of the vocabulary.
_VOCABULARY = re.compile(
    r"(?:^|_)(?:pad|padding|bos|eos|sos|eot|unk|unknown|oov|sep|cls|class|mask|start|end|stop|blank|special"
    r"|image|audio|video|placeholder|prefix|suffix|first|last|next|per|pool|pooling)_token$"
)
_SERVICE_TOKEN = re.compile(
    r"^token$|(?:^|_)(?:access|api|app|auth|oauth|bearer|refresh|session|security|secret|private|personal|jwt|sas"
    r"|read|write|admin|hf|huggingface|hugging_face|hub|wandb|neptune|comet|mlflow|tracking|git|github|gh|gitlab"
    r"|slack|discord|telegram|vault|kaggle|databricks|openai|aws|azure|gcs|storage_options)_token$"
)
_QUANTITY = re.compile(r"(?:^|_)(?:n|num|min|max|len)_|(?:secrets|credentials)$")
_SURE_PARAMETER = re.compile(r"(?i)^sig$|signature|password|(?:api|access|auth|secret)_?(?:key|token)")
_KNOWN_FORMAT = re.compile(
    r"^(?:hf_|gh[opsu]_|glpat-|xox[a-z]-|sk-|AKIA|AIza|eyJ)\S{8}|[A-Za-z0-9]{32}|[0-9a-f]{16}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}"
)
_CHANGE_OF_KIND = re.compile(r"[a-z](?=[A-Z])|[A-Za-z](?=\d)|\d(?=[A-Za-z])")
_SIGNED_URL = re.compile(r"(?i)://\S*[?&][\w-]*sig(?:nature)?=\*\*\*")
# The times and keys with which S3, Google Cloud, CloudFront and Azure sign a URL.
_SIGNING_TERM = re.compile(
    r"(?i)([?&](?:x-(?:amz|goog)-[\w-]+|expires|policy|key-pair-id|s[etv]|sk[etv]|sk[ot]id)=)[^&\s'\"]+"
)


def is_credential(key: str, value: Any) -> bool:
    """Whether the value may be a credential, and so must not be stored or shown."""
    if value is None or isinstance(value, bool | dict):
        return False
    dotted = _snake_case(key)
    name = dotted.replace(".", "_")
    if _SECRET_NAME.search(name) or _SECRET_SECTION.search(dotted):
        return True
    if not isinstance(value, str) or _VOCABULARY.search(name) or value.startswith(("<", "[")):
        return False
    return name.rpartition("_")[2] == "token"


def is_sure_credential(key: str, value: Any) -> bool:
    """Whether that is more than a guess, as it is for `hf_token` and not for `lang_token: en` or `num_secrets: 3`."""
    if not is_credential(key, value):
        return False
    dotted = _snake_case(key)
    name = dotted.replace(".", "_")
    if _SECRET_SECTION.search(dotted) or _SERVICE_TOKEN.search(name) or _looks_generated(str(value)):
        return True
    is_count = str(value).isdecimal() and _QUANTITY.search(dotted.rpartition(".")[2])
    return bool(_SECRET_NAME.search(name)) and not is_count and not isinstance(value, float)


def hide_sure_credentials(key: str, value: Any) -> Any:
    """A JSON value without what may be rotated, but with all that is hidden only on a guess."""
    if is_sure_credential(key, value):
        return HIDDEN
    if isinstance(value, dict):
        return {name: hide_sure_credentials(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [hide_sure_credentials(key, item) for item in value]
    return hide_signing_terms(redact(value, _is_sure_parameter)) if isinstance(value, str) else value


def hide_signing_terms(value: Any) -> Any:
    """A redacted JSON value without the parts of its signed URLs that change whenever they are signed again."""
    if isinstance(value, dict):
        return {name: hide_signing_terms(item) for name, item in value.items()}
    if isinstance(value, list):
        return [hide_signing_terms(item) for item in value]
    is_signed = isinstance(value, str) and _SIGNED_URL.search(value)
    return _SIGNING_TERM.sub(rf"\1{HIDDEN}", value) if is_signed else value


def _is_sure_parameter(name: str, value: str) -> bool:
    return bool(_SURE_PARAMETER.search(name)) or is_sure_credential(name, value) or _looks_generated(value)


def _looks_generated(text: str) -> bool:
    """Whether it has a known form, or a long word that keeps changing between cases and digits."""
    words = re.findall(r"\S{16,}", text)
    return bool(_KNOWN_FORMAT.search(text)) or any(len(_CHANGE_OF_KIND.findall(word)) >= 6 for word in words)


def _snake_case(key: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", key).lower()


def hide_in_arguments(arguments: Sequence[str]) -> list[str]:
    """A command line that is safe to store: `key=value`, `--key=value` and `--key value` are covered."""
    safe = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        key, equals, value = argument.partition("=")
        if before.startswith("-") and "=" not in before and is_credential(before, argument):
            safe.append(HIDDEN)
        elif equals and is_credential(key.lstrip("+"), value):
            safe.append(f"{key}={HIDDEN}")
        else:
            safe.append(redact(argument))
    return safe
