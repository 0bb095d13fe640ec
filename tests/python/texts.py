"""Texts that tokenizers find hard."""

import random

PROSE = [
    "The miller's daughter said she'd wait, but THEY'RE late and it'S 9:45 p.m. already.",
    "Größere Fußgängerübergänge kosten 1.234,56 € – oder «presque rien», dit l'œuvre.",
    "¿Dónde está la niña? Zażółć gęślą jaźń. İstanbul'da ılık bir akşam. Tiếng Việt có dấu.",
    "Утром мы поехали на рынок; Ґанок був мокрий. Η θάλασσα ήταν ήσυχη, ΟΔΟΣ 12.",
    "今天下午三点，我们在图书馆见面。价格是１２３元！東京の夜は静かでした。カタカナ、ひらがな。",
    "오늘은 날씨가 맑습니다. ฉันชอบกินข้าวผัด। कल सुबह ४५ लोग आए थे। தமிழ் ஒரு மொழி.",
    "ذهب الولد إلى المدرسة في ٢٠٢٤. הספר נמצא על השולחן.",
    "👩‍🔬🇳🇴 ❤️ 👍🏽 ½ ² Ⅷ ① 3.14159265 1000000 0x1F 1e-9 ∑∞ ™ ﬁ ǅ",
    "cafe\u0301 a\u0323\u0307 a\u0307\u0323 \u212b \u1100\u1161\u11a8 \uac00\u11a7 \u0344 \u0958",
]

CODE = [
    'def area(r: float) -> float:\n    """πr²"""\n    return 3.14 * r**2  # why?\n\n\n\tpass\n',
    "#include <stdio.h>\r\nint main(void) {\r\n\tfor (int i=0;i<100;++i) x[i]->y |= ~0u;\r\n}\r\n",
    '{"camelCaseKey": [1, 22, 333, 4444], "HTTPServer": "a/b//c\\n", "snake_case": null}\n//\n/',
    "SELECT *  FROM t   WHERE a<>'it''s'  AND n =   7;    \n   \n  -- done   ",
]

EDGES = ["", " ", "  ", "\n", " \n ", "a", " a", "  a", "a ", "'s", "12345", "\t\t1", "a\0b", "▁a"]

# U+180E is a space to some regular-expression engines, and not to others.
PIECES = [
    *" \t\n\r\x0b\x0c\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u3000",
    *"aZséßſǅЯжΩ中あカ한ʰก\u0301\u0323\u093f",
    *"07٣½.,!/_-$+'\"`“。！€😀",
    *["  ", "   ", "\r\n", "\n\n", "'s", "'LL", "'t", "the", " The", "ABC", "123"],
]


def jumble(seed, count):
    """Kinds of character in every order, to reach each branch of a pre-tokenizer."""
    return "".join(random.Random(seed).choices(PIECES, k=count))


SAMPLES = ["\n".join(PROSE), "".join(CODE), *EDGES, jumble(1, 30_000)]
