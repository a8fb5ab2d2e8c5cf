"""libllama's tokenizer, a window of the text at a time.

Its regular expressions recurse for each character of a match, so a long run overflows the stack.
Some of them, and its search for special tokens, also take time quadratic in the text.

A window ends where cutting changes none of the tokens nearby, and is read after the end of the
window before it. So only a run of half a window or more can get other tokens than in one call.
"""

from libc.string cimport memcpy, strcmp
from libcpp.string cimport string

from .llama_api cimport *

cdef enum:
    WINDOW = 2048
    # How many bytes on each side of a cut are taken to bear on it. No special token is longer.
    MARGIN = 128
    # In some runs no cut will do.
    ATTEMPTS = 4
    MOST_DIGITS = 120


cdef Tokenizer tokenizer_of(const llama_model *model) noexcept:
    cdef char[32] name
    llama_model_meta_val_str(model, "tokenizer.ggml.pre", name, sizeof(name))
    return Tokenizer(llama_model_get_vocab(model), not (strcmp(name, "superbpe") and strcmp(name, "tekken-num3")))


cdef int tokenize(
    const Tokenizer *tokenizer, const char *text, Py_ssize_t size, bint midway, bint special, Tokens &tokens
) except -1 nogil:
    """Append the tokens of `text`. `midway`, it does not start a text. With `special`, the names of
    control tokens become those tokens."""
    cdef Py_ssize_t at, cut, start = 0, digits = 0
    # Even a window of digits takes such a tokenizer a second, so they are cut between its groups.
    for at in range(size + 1 if tokenizer.counts_digits else 0):
        if at < size and c"0" <= text[at] <= c"9":
            digits += 1
            continue
        cut = at - digits + (digits - 1) % MOST_DIGITS + 1 if digits else at
        while cut < at:
            in_windows(tokenizer.vocab, text + start, cut - start, midway, special, tokens)
            start, cut = cut, cut + MOST_DIGITS
        digits = 0
    return in_windows(tokenizer.vocab, text + start, size - start, midway, special, tokens)


cdef int32_t tokenize_for_llguidance(
    const Tokenizer *tokenizer, const char *text, int32_t size, int32_t *out, int32_t room, cbool add, cbool special
) noexcept nogil:
    """In place of `llama_tokenize`. That throws on a byte with no token, which would abort Rust."""
    cdef Tokens tokens
    with gil:
        try:
            with nogil:
                tokenize(tokenizer, text, size, False, special, tokens)
        except Exception:
            return 0
    if tokens.size() > <size_t>room:
        return -<int32_t>tokens.size()
    if tokens.size():
        memcpy(out, tokens.data(), tokens.size() * sizeof(int32_t))
    return tokens.size()


cdef int in_windows(
    const llama_vocab *vocab, const char *text, Py_ssize_t size, bint midway, bint special, Tokens &tokens
) except -1 nogil:
    cdef Py_ssize_t start = 0, end
    # SentencePiece puts a space before a text, but not after a line break.
    cdef string window, line_break = string(b"\n"), nothing, before = line_break if midway else nothing
    cdef string after_cut
    while start < size:
        end = size
        if size - start > WINDOW + 2 * MARGIN:
            end = find_cut(vocab, text, start, size, special, after_cut)
        window.assign(text + start, end - start)
        if not append_after(vocab, before, window, special, tokens):
            if not append_after(vocab, line_break, window, special, tokens):
                append_after(vocab, nothing, window, special, tokens)
        start, before = end, after_cut
    return 0


cdef Py_ssize_t find_cut(
    const llama_vocab *vocab, const char *text, Py_ssize_t start, Py_ssize_t size, bint special, string &before
) except -1 nogil:
    """Where the window at `start` ends. `before` gets the text that leads up to there."""
    # A run's tokens depend on where it begins and ends, so the cut avoids it and the trial has all of it.
    cdef Py_ssize_t cut = run_edge(text, start + WINDOW, start + WINDOW // 2)
    cdef Py_ssize_t reach = WINDOW // 2
    if cut <= start + WINDOW // 2:
        cut, reach = character_start(text, start + WINDOW), 2 * MARGIN
    elif text[cut - 1] == c" ":
        cut -= 1  # a space goes with what follows it
    cdef Py_ssize_t lead = run_edge(text, cut - MARGIN, cut - WINDOW // 2)
    cdef Py_ssize_t last = character_start(text, cut + MARGIN)
    cdef Py_ssize_t end = run_edge(text, cut + 2 * MARGIN, min(cut + reach, size - 1))
    cdef Tokens uncut, known
    in_one_call(vocab, string(text + lead, end - lead), special, uncut)
    for _ in range(ATTEMPTS):
        before.assign(text + lead, cut - lead)
        in_one_call(vocab, before, special, known)
        if shared_prefix(uncut, known) == known.size():
            return cut
        cut = min(cut + max(bytes_to_finish(vocab, uncut, known), 1), last)
        while cut < last and cut != character_start(text, cut):
            cut += 1
    before.assign(text + lead, cut - lead)
    return cut


cdef int bytes_to_finish(const llama_vocab *vocab, Tokens &uncut, Tokens &known) except? -1 nogil:
    """About how far it is from the end of `known` to the end of the token of `uncut` that it cuts."""
    cdef size_t i, same = shared_prefix(uncut, known)
    cdef int ahead = 0
    # With no room, libllama returns minus the size of the piece.
    for i in range(same, known.size()):
        ahead += llama_token_to_piece(vocab, known[i], NULL, 0, 0, True)
    for i in range(same, uncut.size()):
        if ahead < 0:
            ahead -= llama_token_to_piece(vocab, uncut[i], NULL, 0, 0, True)
    return ahead


cdef bint append_after(
    const llama_vocab *vocab, const string &before, const string &text, bint special, Tokens &tokens
) except -1 nogil:
    """Append the tokens that `text` has after `before`. False if a token spans the two."""
    cdef Tokens known, both
    in_one_call(vocab, before, special, known)
    in_one_call(vocab, before + text, special, both)
    if shared_prefix(both, known) < known.size():
        return False
    tokens.insert(tokens.end(), both.begin() + known.size(), both.end())
    return True


cdef int in_one_call(const llama_vocab *vocab, const string &text, bint special, Tokens &tokens) except -1 nogil:
    cdef int32_t count = -<int32_t>text.size() - 4
    while count < 0:
        tokens.resize(-count)
        count = llama_tokenize(vocab, text.data(), text.size(), tokens.data(), tokens.size(), False, special)
    tokens.resize(count)
    return 0


cdef size_t shared_prefix(Tokens &first, Tokens &second) noexcept nogil:
    cdef size_t count = 0
    while count < first.size() and count < second.size() and first[count] == second[count]:
        count += 1
    return count


cdef Py_ssize_t run_edge(const char *text, Py_ssize_t at, Py_ssize_t limit) noexcept nogil:
    """The first place from `at` towards `limit` where the kind of character changes, or else `limit`."""
    while at != limit and kind_of(text[at - 1]) == kind_of(text[at]):
        at += 1 if at < limit else -1
    return character_start(text, at)


cdef int kind_of(unsigned char byte) noexcept nogil:
    """Blank, digit, letter or other. All beyond ASCII counts as a letter."""
    if byte <= c" ":
        return 0
    if c"0" <= byte <= c"9":
        return 1
    return 2 if byte >= 0x80 or c"a" <= byte | 0x20 <= c"z" else 3


cdef Py_ssize_t character_start(const char *text, Py_ssize_t at) noexcept nogil:
    cdef Py_ssize_t start = at
    while start > max(at - 3, 0) and text[start] & 0xC0 == 0x80:
        start -= 1
    return start
