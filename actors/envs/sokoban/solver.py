"""Finding the moves that solve a position, by a best-first search over pushes."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from typing import Literal, NamedTuple

from actors.envs.sokoban.board import DIRECTIONS, Board, Direction, each, neighbours, offsets, shift
from actors.envs.sokoban.slices import Search, Sliced

NODE_LIMIT = 100_000
"""How many positions one search may queue, which bounds its memory as well as its time."""

# How far the quick search trusts its estimate. More finds a solution sooner, but a longer one.
_GREED = 12

Unsolved = Literal["no_solution", "search_limit"]
Solution = list[Direction] | Unsolved


class _Node(NamedTuple):
    """A position just after a push. The player stands where the box was, and pushed it by `offset`."""

    priority: int
    order: int
    moves: int
    pushes_left: int
    boxes: int
    player: int
    offset: int
    parent: "_Node | None"


async def solve(board: Board, steps_left: int, node_limit: int = NODE_LIMIT) -> Solution:
    """A solution, or why there is none. It exceeds `steps_left` only if none was found that fits."""
    return await Sliced(lambda: _solve(board, steps_left, node_limit)).result()


def _solve(board: Board, steps_left: int, node_limit: int) -> Search[Solution]:
    distances = yield from _push_distances(board)
    quick = yield from _search(board, distances, node_limit)
    if isinstance(quick, str) or len(quick) <= steps_left:
        return quick
    shortest = yield from _search(board, distances, node_limit, within=steps_left)
    return quick if isinstance(shortest, str) else shortest


def _push_distances(board: Board) -> Search[dict[int, int]]:
    """The pushes from each cell to its nearest target in an empty room. A cell that is missing is dead."""
    distances: dict[int, int] = {}
    floor = board.floor
    reached = layer = board.targets
    pushes = 0
    while layer:
        for cell in each(layer):
            distances[cell] = pushes
            yield
        pulled = 0
        for offset in offsets(board.width):
            pulled |= shift(layer, offset) & floor & shift(floor, -offset)
        layer = pulled & ~reached
        reached |= layer
        pushes += 1
    return distances


def _search(
    board: Board, distances: dict[int, int], node_limit: int, within: int | None = None
) -> Search[Solution]:
    """Any solution, quickly; or, given `within`, the shortest one if it takes at most that many moves."""
    live, floor, width = sum(distances), board.floor, board.width
    if board.boxes & ~live:
        return "no_solution"
    greed = _GREED if within is None else 1
    order = count()
    estimate = sum(distances[box] for box in each(board.boxes))
    queue = [_Node(0, next(order), 0, estimate, board.boxes, board.player, 0, None)]
    visited: dict[int, int] = defaultdict(int)
    while queue:
        yield
        node = heappop(queue)
        boxes = node.boxes
        if boxes == board.targets:
            return (yield from _moves_to(node, board))
        if node.player & visited[boxes]:
            continue
        rings = _rings(node.player, floor & ~boxes, width)
        # Where the player stands within one open area matters to a solution's length, but to nothing else.
        visited[boxes] |= sum(rings) if within is None else node.player
        for walk, box, offset in _pushes(boxes, rings, live, width):
            landing = shift(box, offset)
            pushed = boxes ^ box ^ landing
            if box & visited.get(pushed, 0) or _jammed(board, pushed, landing):
                continue
            moves = node.moves + walk + 1
            pushes_left = node.pushes_left - distances[box] + distances[landing]
            if within is not None and moves + pushes_left > within:
                continue
            if (queued := next(order)) > node_limit:
                return "search_limit"
            priority = moves + greed * pushes_left
            heappush(queue, _Node(priority, queued, moves, pushes_left, pushed, box, offset, node))
            yield
    return "no_solution"


def _rings(start: int, free: int, width: int) -> list[int]:
    """The cells that are 0, 1, 2... steps from `start`."""
    rings = []
    ring = start
    while ring:
        rings.append(ring)
        free &= ~ring
        ring = neighbours(ring, width) & free
    return rings


def _pushes(boxes: int, rings: list[int], live: int, width: int) -> Iterator[tuple[int, int, int]]:
    """Each push onto a live cell: the steps to walk first, the box, and its offset."""
    reachable, landings = sum(rings), live & ~boxes
    for offset in offsets(width):
        for box in each(boxes & shift(reachable, offset) & shift(landings, -offset)):
            stand = shift(box, -offset)
            walk = 0
            while not rings[walk] & stand:
                walk += 1
            yield walk, box, offset


def _jammed(board: Board, boxes: int, moved: int) -> bool:
    """Whether the box that moved completes a cluster that can never move, with a box off its target."""
    width, walls = board.width, board.walls
    if not neighbours(moved, width) & boxes:
        return False
    # Suppose that no box can move, then let go of those that have a free axis, until none has.
    stuck = boxes
    while moved & stuck:
        solid = walls | stuck
        held = stuck & (solid << 1 | solid >> 1) & (solid << width | solid >> width)
        if held == stuck:
            return bool(stuck & ~board.targets)
        stuck = held
    return False


def _moves_to(node: _Node, board: Board) -> Search[list[Direction]]:
    """Spell out the walks and pushes that led to `node`, working back from it."""
    direction_of = dict(zip(offsets(board.width), DIRECTIONS, strict=True))
    backwards = []
    while parent := node.parent:
        backwards.append(direction_of[node.offset])
        cell = shift(node.player, -node.offset)
        rings = _rings(parent.player, board.floor & ~parent.boxes, board.width)
        for ring in reversed(rings[: node.moves - parent.moves - 1]):
            offset = next(offset for offset in direction_of if shift(cell, -offset) & ring)
            backwards.append(direction_of[offset])
            cell = shift(cell, -offset)
            yield
        node = parent
    return backwards[::-1]
