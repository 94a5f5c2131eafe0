"""Whether lines of JSON bring no new key or type, which a pattern tells in a sixth of the time of parsing."""

import json
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

_WHOLE = r"-?(?:0|[1-9]\d{0,17})"
# Halves of a surrogate pair are left to the parser, which sees whether they match.
_ESCAPE = r'\\["\\/bfnrt]|\\u(?:[0-9a-cefA-CEF][[:xdigit:]]|[dD][0-7])[[:xdigit:]]{2}'
_VALUES = {
    pa.null(): "null",
    pa.bool_(): "null|true|false",
    pa.int64(): f"null|{_WHOLE}",
    pa.float64(): rf"null|{_WHOLE}(?:\.\d+)?(?:[eE][+-]?\d\d?)?",
    pa.string(): rf'null|"(?:[^"\\\x00-\x1f]|{_ESCAPE})*"',
}
# RE2 builds a state for each letter of a key. That pays only in a long block, and while all fit in memory.
_BYTES_WORTH_A_LETTER, _MOST_LETTERS = 400, 2_500


def has_only(block: bytes, types: Mapping[str, pa.DataType]) -> bool:
    """Tell whether each line is surely an object whose keys have these types. False means only: parse it.

    >>> lines, types = b'{"a": 1}\\n{"a": null}\\n' * 100, {"a": pa.int64()}
    >>> has_only(lines, types), has_only(lines + b'{"a": 1.5}', types)
    (True, False)
    """
    keys: dict[pa.DataType, list[bytes]] = {}
    for key, stored in types.items():
        spellings = {json.dumps(key), json.dumps(key, ensure_ascii=False)}
        keys.setdefault(stored, []).extend(each.encode(errors="surrogatepass") for each in sorted(spellings))
    letters = sum(len(key) for each in keys.values() for key in each)
    if block[:1] != b"{" or letters > min(_MOST_LETTERS, len(block) / _BYTES_WORTH_A_LETTER):
        return False
    member = "|".join(
        f"(?:{'|'.join(map(_literal, each))}): ?(?:{_value(stored)})" for stored, each in keys.items()
    )
    lines = rf"^(?:(?:^\{{|, ?|\}}\r?\n\{{)(?:{member}))+\}}\r?\n?$"
    ends = pa.array([0, len(block)], pa.int32()).buffers()[1]
    text = pa.Array.from_buffers(pa.binary(), 1, [None, ends, pa.py_buffer(block)])
    try:
        text.cast(pa.string())
    except pa.ArrowInvalid:
        return False
    return bool(pc.match_substring_regex(text, lines)[0].as_py())


def _literal(key: bytes) -> str:
    return "".join(rf"\x{byte:02x}" for byte in key)


def _value(stored: pa.DataType) -> str:
    if not pa.types.is_list(stored):
        return _VALUES[stored]
    item = f"(?:{_VALUES[stored.value_type]})"
    return rf"null|\[(?:{item}(?:, ?{item})*)?\]"
