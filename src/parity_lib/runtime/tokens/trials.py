"""Texts and chats on which tokenizers tend to differ, and that a workload may lack."""

TEXTS = {
    "digits after whitespace": "a\n\n1. one\n\n2.  22   333\t4444 x  5",
    "long numbers": "Pi is 3.14159265358979, and 1234567890 is 1,234,567,890.",
    "code": "def f(x):\n\tif x:\r\n        return {'a': [x]}  # it's\n\n\n",
    "spaces at both ends": "  two before, two after  ",
    "capitals and accents": "I'LL say: École, e\u0301cole, STRASSE, Straße, ﬁn, Ⅸ",
    "other scripts": "你好，世界。こんにちは Привет مرحبا नमस्ते 🙂👍🏽",
    "a long text": " ".join(f"Line {line} of a text that goes on." for line in range(1500)),
}


SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": " What is 1 + 1?\n"}


ASSISTANT = {"role": "assistant", "content": "2."}


CHATS = {"one turn": [USER], "a system turn": [SYSTEM, USER], "several turns": [USER, ASSISTANT, USER]}
