"""Gives a chunk's tokens the rows and the coordinates that the sequence's pictures imply."""

from cism_core.api.chunks import MAX_TWO_WAY_TOKENS


cdef Pictures read_pictures(object architecture) except *:
    return Pictures(architecture.row_size, architecture.sees_whole_pictures, architecture.picture_token)


cdef void place_embedded(const Pictures *pictures, Arena arena, object embedded, Token *tokens, int start,
                         int end) except *:
    """`tokens` are those of positions `start` to `end`, and are filled as for text."""
    cdef int first, last, columns, i, time, done = 0
    cdef int saved = 0  # how far the coordinates of text have fallen behind its positions
    cdef const float *rows
    cdef Token *token
    for span in embedded:
        first, last, columns = span.start, span.end, span.columns
        if not done <= first < last or columns < 1:
            raise ValueError("embedded spans must be in order, and not overlap")
        if first >= end:
            break
        shift_text(tokens, start, done, first, saved)
        time, done = first - saved, last
        saved += last - first - max(columns, (last - first) // columns)
        if last <= start:
            continue
        if pictures.two_way and (last > end or last - first > MAX_TWO_WAY_TOKENS):
            raise ValueError("a chunk must reach the end of a picture whose tokens see each other")
        if span.rows is None:
            raise ValueError("a chunk reaches a span that has no rows")
        rows = <float *>arena.borrow(span.rows, "f", (last - first) * pictures.row_size)
        for i in range(max(first, start), min(last, end)):
            token = tokens + (i - start)
            token.id, token.row = pictures.token, rows + (i - first) * pictures.row_size
            token.coordinates[0] = time
            token.coordinates[1] = time + (i - first) // columns
            token.coordinates[2] = time + (i - first) % columns
            if pictures.two_way:
                token.last_visible = last - 1
    shift_text(tokens, start, done, end, saved)


cdef void shift_text(Token *tokens, int start, int first, int last, int saved) noexcept:
    cdef int i, axis
    for i in range(max(first, start), last):
        for axis in range(3):
            tokens[i - start].coordinates[axis] = i - saved
