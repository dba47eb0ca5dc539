from hypothesis import strategies as st


@st.composite
def levels(draw):
    """A small walled level in XSB, not yet solved and not always solvable."""
    height, width = draw(st.integers(4, 6)), draw(st.integers(4, 6))
    inside = [(row, column) for row in range(1, height - 1) for column in range(1, width - 1)]
    count = draw(st.integers(1, 2))
    player, *rest = draw(st.permutations(inside))
    boxes, spare = rest[:count], rest[count:]
    inner_walls = spare[: draw(st.integers(0, len(spare) // 3))]
    spots = [cell for cell in inside if cell not in inner_walls and cell != boxes[0]]
    targets = draw(st.permutations(spots))[:count]

    def glyph(cell):
        if cell not in inside or cell in inner_walls:
            return "#"
        return ("@+" if cell == player else "$*" if cell in boxes else " .")[cell in targets]

    return "\n".join("".join(glyph((row, column)) for column in range(width)) for row in range(height))
