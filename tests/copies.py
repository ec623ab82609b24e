"""Keep the definitions that scripts share identical.

After you edit one script, copy its shared definitions into the others:

    python tests/copies.py algos/dqn.py
"""

import argparse
import ast
from pathlib import Path

# These differ between scripts. A class's other methods are still shared.
UNSHARED = {"ALGORITHM", "PLAIN", "ATARI", "PAPER", "ATARI_PAPER", "get_preset", "update", "train"}
UNSHARED |= {"Args", "Network", "Network.__init__", "Model", "Model.__init__", "Model.forward"}
UNSHARED_IN = {
    "actor_critic.py": {"Agent", "Agent.q_values"},
    "rainbow_multi_agent.py": {"select_actions", "EnvFactory", "make_env", "evaluate", "load_agent"}
    | {"EnvAdapter", "EnvAdapter.__init__", "EnvAdapter.adapt", "Environments"}
    | {f"Environments.{name}" for name in ("__init__", "reset", "send", "receive", "record", "close")},
}


def get_definitions(path):
    """Return the source of each top-level function, class, type and constant, and of each method, by name."""
    lines, definitions = path.read_text().splitlines(keepends=True), {}

    def visit(node, prefix=""):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                first_line = min(part.lineno for part in [node, *node.decorator_list])
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)) if not prefix:
                first_line = node.lineno
            case ast.TypeAlias(name=ast.Name(id=name)):
                first_line = node.lineno
            case _:
                return
        definitions[prefix + name] = "".join(lines[first_line - 1 : node.end_lineno])
        for member in node.body if isinstance(node, ast.ClassDef) else []:
            visit(member, f"{name}.")

    for node in ast.parse("".join(lines)).body:
        visit(node)
    return definitions


def get_differences(source, other):
    """For each shared name whose text differs, return the other script's text and the source's."""
    unshared = UNSHARED | UNSHARED_IN.get(source.name, set()) | UNSHARED_IN.get(other.name, set())
    new = {name: text for name, text in get_definitions(source).items() if name not in unshared}
    return {name: (old, new[name]) for name, old in get_definitions(other).items() if new.get(name, old) != old}


def copy_definitions(source):
    for path in sorted(source.parent.glob("*.py")):
        for name, (old, new) in get_differences(source, path).items():
            path.write_text(path.read_text().replace("\n" + old, "\n" + new, 1))
            print(f"{path.name}: {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="the script that you edited")
    copy_definitions(parser.parse_args().source)
