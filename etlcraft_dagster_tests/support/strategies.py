"""Hypothesis strategies shared by several test packages."""

from hypothesis import strategies as st


@st.composite
def mutations(draw, samples, fragments, max_edits=4, max_deleted_length=20):
    """Draw one of `samples` (all strings or all bytes) with up to `max_edits` slices deleted or replaced.

    `fragments` is a strategy for the replacements, of the same type as `samples`.
    """
    content = draw(st.sampled_from(samples))
    for _ in range(draw(st.integers(1, max_edits))):
        start = draw(st.integers(0, len(content)))
        end = start + draw(st.integers(0, max_deleted_length))
        content = content[:start] + draw(st.just(content[:0]) | fragments) + content[end:]
    return content
