"""Run the console's ARM64 code under qemu-user, and compare every row with ALE's.

    python scripts/check_arm.py [GAME...]

It needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross. A small C program maps
a copy of one env's memory at the same addresses, steps it, and writes out each row.
"""

import ctypes
import mmap
import random
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from envwire.atari.console import core
from envwire.atari.console.board import Board
from envwire.atari.console.chips.video import masks
from envwire.atari.console.translator import translation
from envwire.atari.pixels import layout
from envwire.atari.pixels.reducer import plan_for
from envwire.native import jit
from envwire.protocol import rows
from envwire.protocol.messages import Open, Reset
from envwire.protocol.reduction import Reduction
from envwire.workers.backends import atari

GAMES = ("pong", "seaquest", "montezuma_revenge", "pitfall2", "tic_tac_toe_3d")
TRIPLE, STEPS = "aarch64-unknown-linux-gnu", 300
PLAYER = r"""
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
long step(void *env, const char *codes, long count), run(void *console), rules(void *console);
static uintptr_t word(void) { uintptr_t w = 0; fread(&w, 8, 1, stdin); return w; }
int main(int translated, char **unused) {
    for (uintptr_t page, size = word(); (page = word());) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
        if (mmap((void *)page, size, PROT_READ | PROT_WRITE, flags, -1, 0) != (void *)page)
            return 2;
        fread((void *)page, size, 1, stdin);
    }
    void *env = (void *)word(), **translation = (void **)word(), *row = (void *)word();
    translation[0] = translated > 1 ? (void *)run : 0;
    translation[1] = translated > 1 ? (void *)rules : 0;
    char codes[4];
    for (size_t size = word(); fread(codes, 4, 1, stdin); fwrite(row, size, 1, stdout))
        step(env, codes, 4);
    return 0;
}
"""


def start_backend(game, emulator):
    """Return a back end that has been reset, and the array to which it writes its row."""
    request = Open(envs=[], observe="reduced", extras=["ram"], emulator=emulator)
    backend = atari.build(game, {}, request)
    table = rows.Rows(rows.atari_row(request, [backend.description.console.screen_size]), 1, None)
    backend.bind(table, 0)
    backend.reset(Reset(envs=[0], seeds=[0]), 0)
    return backend, table.raw


def arrays_of_plan(backend):
    game = backend._game
    plan = plan_for(Reduction(), game.screen_shape, game.rgb_palette, game.gray_palette)
    return layout._pack(plan).keeps_alive


def memory_image(backend, row):
    """Return the start of the C program's input.

    That is the page size, each page that a step uses after its address, and a zero. Then come the
    addresses of the env, of the pointer to the translated code and of the row, and the row's size.
    """
    driver = backend._driver
    plan = driver.console.canvas.plan[0]
    arrays = [row, backend._reduced, masks.patterns(), *arrays_of_plan(backend)]
    structures = [backend._env, backend._episode, driver.board, driver.console, plan]
    spans = [(array.ctypes.data, array.nbytes) for array in arrays]
    spans += [(ctypes.addressof(each), ctypes.sizeof(each)) for each in structures]
    spans.append((first := driver.console.frame_buffers[0].pixels, driver.address - first))
    size = mmap.PAGESIZE
    pages = {page for at, count in spans for page in range(at & -size, at + count, size)}
    copies = (struct.pack("<Q", page) + ctypes.string_at(page, size) for page in sorted(pages))
    slot = ctypes.addressof(driver.board) + Board.translation.offset
    addresses = struct.pack("<5Q", 0, backend._address, slot, row.ctypes.data, row.nbytes)
    return b"".join((struct.pack("<Q", size), *copies, addresses))


def check(game, folder):
    """Yield whether the rows equal ALE's: first for the interpreter, then for the translation."""
    ours, row = start_backend(game, "console")
    theirs, their_row = start_backend(game, "ale")
    driver, rng, actions, expected = ours._driver, random.Random(0), b"", b""
    while theirs.running and len(actions) < 4 * STEPS:
        theirs.step(codes := bytes([rng.randrange(18)]) * 4)
        theirs.publish()
        actions, expected = actions + codes, expected + their_row.tobytes()
    code = jit.compile_module(translation.writer(driver.game, driver.image), TRIPLE)
    (folder / "game.o").write_bytes(code)
    link = [
        "aarch64-linux-gnu-gcc",
        "-static",
        "-w",
        "player.c",
        "core.o",
        "game.o",
        "-o",
        "player",
    ]
    subprocess.run(link, cwd=folder, check=True)
    stdin_bytes = memory_image(ours, row) + actions
    for runner, flags in (("interpreter", []), ("translation", ["translated"])):
        command = ["qemu-aarch64", folder / "player", *flags]
        same = (
            subprocess.run(command, input=stdin_bytes, stdout=subprocess.PIPE, check=True).stdout
            == expected
        )
        print(f"{game}, {runner}: {len(actions) // 4} steps {'equal' if same else 'DIFFER'}")
        yield same


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "player.c").write_text(PLAYER)
        (Path(name) / "core.o").write_bytes(jit.compile_module(core.write, TRIPLE))
        outcomes = [same for game in sys.argv[1:] or GAMES for same in check(game, Path(name))]
    sys.exit(not all(outcomes))
