"""Which replies are right."""

# ruff: noqa: RUF001
import pytest

from flagops.evaluate.judging import mentions
from flagops.evaluate.tasks import is_right

# An answer, replies that hold it, and replies that do not.
NUMBERS = [
    (
        "5",
        "+5|5.|$5|5%|5.0|5.00|- 5|3-5|5–7|F-5|so—5|No.5|well...5|是5个|5개|๕|٥|５|1/5/2024|5，3个",
        "-5|−5|–5|(-5)|-$5|$-5|是-5度|minus 5|.5|$.5|0.5|5.5|5,5|1/5|5/8|⅕|5½|5 1/2|5²|2^5|1e-5"
        "|5:30|5,000|5 000|5'000|5.000|15|๑๕|v1.5|5th",
    ),
    ("-5", "-5|−5|to –5°C|是-5度|-$5|negative 5|x=-5", "5|3-5|3–5|3%-5%|F-5|-50|-5.5|8 minus 5"),
    ("−2.5", "-2.5|-٢٫٥", "2.5|-2.55|-12.5"),
    ("0.5", ".5|$.5|0.5", "10.5|-.5|0.55|5"),
    (
        "1000",
        "1,000|1 000|1\u202f000|1'000|1,000.00|１，０００",
        "1,000,000|21,000|1.000|10³|0.1000",
    ),
    ("1,000,000", "1000000|1.000.000|10,00,000", "1,000"),
    ("500", "in 2020 500 came|200, 500", "1,500|1 500|.500"),
    ("1/2", "½|1⁄2|1/2.", "1/25|11/2|3½|3 1/2|-1/2"),
    ("31", "31", "3½"),
    ("5%", "5 %|5 percent|5％|3-5%", "5|15%|0.5%|-5%"),
    ("3-5", "3–5|3 - 5", "13-5|3-50|-3-5"),
    ("7:30", "at 7:30.", "17:30|7:30:15"),
    ("五", "是五个", "十五|五十"),
]
WORDS = [
    ("New York.", "It is NEW\n york, I think|**New York**", "New Yorker"),
    ("Ines", "Ines's|是Ines。|Ines입니다|คือInesครับ|I\u00adnes", "Inessa|Ines\u0301"),
    ("анна", "Анна", "Жанна"),
    ("café", "cafe\u0301|CAFÉ", "cafe"),
    ("Straße", "STRASSE", "Strassen"),
    ("İzmir", "izmir|IZMIR", "İzmirli"),
    ("C++", "in C++11", "C+"),
    ("a.c", "A.C", "abc"),
    (".", "a.", ""),
    ("राम", "वह राम है", "रामायण|आराम"),
    ("مصر", "في مِصْر", "مصري"),
    ("北京", "首都是北京市|北 京", "南京"),
    ("三星", "第一三星", "三"),
    ("インド", "答えはインドです|ｲﾝﾄﾞ", "インドネシア|イント"),
    ("か", "あかい", "が|か\u3099"),
    ("กรุงเทพ", "คำตอบคือกรุงเทพครับ|กรุง\u200bเทพ", "กรุงเทพี"),
    ("ไก", "ไกปืน", "ไก่"),
    ("มา", "เขามาแล้ว", "เมา|ม้า"),
    ("น้ำ", "ดื่มน้ำเย็น", "นำ"),
    ("ວຽງຈັນ", "ນະຄອນຫຼວງວຽງຈັນແມ່ນ", "ວຽງຈັນີ"),
    ("ភ្នំពេញ", "រាជធានីគឺភ្នំពេញហើយ", "ភ្នំពេញ្ញ"),
    ("ရန်ကုန်", "အဖြေကရန်ကုန်ဖြစ်သည်", "ရန်ကုန်း"),
    ("ལྷ་ས་", "རྒྱལ་ས་ལྷ་ས་ཡིན།|ལྷ་ས།|ལྷ་སའི་|ལྷ་སར་", "ལྷ་སེ|ལྷ་སང་"),
    ("서울", "수도는 서울입니다|서울에서|서울은", "남서울|서운"),
]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"), NUMBERS + WORDS, ids=range(len(NUMBERS + WORDS))
)
def test_an_answer_cuts_no_word_or_number(answer, right, wrong):
    replies = [*right.split("|"), *wrong.split("|")]
    assert [x for x in replies if is_right(x, ["something else", answer])] == right.split("|")


def test_mentions_are_places_in_the_text_as_it_was():
    text = "ﬁve ½ is not -5 or ５, but 1,000 ｲﾝﾄﾞ"
    spans = mentions(text, ["5", "1000", "インド", "five"])
    assert [text[start:end] for start, end in spans] == ["５", "1,000", "ｲﾝﾄﾞ", "ﬁve"]
