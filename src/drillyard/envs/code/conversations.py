"""Finding a function, and example calls that can check it, in a conversation about code."""

import ast
import doctest
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from drillyard.envs.code.fences import python_blocks
from drillyard.envs.code.grading import SOLUTION_SECONDS
from drillyard.envs.code.problems import MAX_CODE, Problem, Unusable, called, level_of, parse, tidy
from drillyard.envs.code.sandbox.pool import Sandbox
from drillyard.envs.rows import field

# Whether the assistant is speaking, and the text.
Turn = tuple[bool, str]

_SPEAKERS = {"user": False, "human": False, "assistant": True, "gpt": True}
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)
_NO_FUNCTION = "no Python function"


def turns_of(row: Mapping[str, Any]) -> list[Turn]:
    """From a list of messages, or one question with its answer. Empty if the row is neither."""
    if isinstance(messages := field(row, "messages", "conversations"), list):
        pairs = [(field(m, "role", "from"), field(m, "content", "value")) for m in messages if isinstance(m, Mapping)]
    else:
        question, answer = field(row, "query", "instruction", "question"), field(row, "answer", "response", "output")
        pairs = [("user", question), ("assistant", answer)] if answer else []
    return [(_SPEAKERS[who], tidy(text)) for who, text in pairs if str(who) in _SPEAKERS and isinstance(text, str)]


def from_conversation(sandbox: Sandbox, name: str, turns: list[Turn]) -> Problem:
    """The last answer that can be checked is taken as true, since earlier ones are often corrected."""
    reason = _NO_FUNCTION
    for index in reversed([index for index, (answers, _) in enumerate(turns) if answers]):
        asked = [text for answers, text in turns[:index] if not answers and not text.startswith("Execution result")]
        try:
            return _from_answer(sandbox, name, "\n\n".join(asked).strip(), turns[index][1])
        except Unusable as error:
            reason = str(error) if reason == _NO_FUNCTION else reason
    raise Unusable(reason)


def _from_answer(sandbox: Sandbox, name: str, description: str, answer: str) -> Problem:
    blocks = python_blocks(answer)
    written = [(block.split("\n"), node) for block in blocks if (tree := parse(block)) for node in tree.body]
    statements = [node for _, node in written]
    if not any(isinstance(node, ast.FunctionDef) for node in statements):
        raise Unusable(_NO_FUNCTION)
    if not _imports(statements) <= sys.stdlib_module_names:
        raise Unusable("needs more than the standard library")
    needed = {name for node in statements if isinstance(node, _DEFINITIONS) for name in _free_names(node)}
    kept = [(lines, node) for lines, node in written if isinstance(node, _DEFINITIONS) or _assigned(node) & needed]
    solution = "\n\n".join(_source(lines, node) for lines, node in kept) + "\n"
    examples = [example for node in statements if not isinstance(node, _DEFINITIONS) for example in _unguarded(node)]
    examples += [example for block in blocks for example in _doctests(block)]
    if not (function := called(statements, examples)):
        raise Unusable("no example calls")
    if not description:
        raise Unusable("no description")
    if max(len(solution), len(description)) > MAX_CODE:
        raise Unusable(f"longer than {MAX_CODE} characters")
    sources = list(map(ast.unparse, examples))
    run = sandbox.run("pin", SOLUTION_SECONDS, solution=solution, function=function, examples=sources)
    if run.stopped:
        raise Unusable(f"the solution {run.stopped}")
    if "!" in run.lines:
        raise Unusable("the solution fails its tests")
    if len(tests := tuple(dict.fromkeys(run.lines))) < 2:
        raise Unusable("fewer than two example calls give a result")
    return Problem(
        id=name or function,
        description=description,
        function=function,
        solution=solution,
        tests=tests,
        difficulty=level_of(solution),
    )


def _source(lines: list[str], node: ast.stmt) -> str:
    first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
    return "\n".join(lines[first - 1 : node.end_lineno])


def _imports(statements: list[ast.stmt]) -> set[str]:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in names}


def _free_names(definition: ast.stmt) -> set[str]:
    nodes = list(ast.walk(definition))
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return {node.id for node in nodes if isinstance(node, ast.Name)} - bound


def _assigned(statement: ast.stmt) -> set[str]:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}


def _unguarded(statement: ast.stmt) -> list[ast.stmt]:
    match statement:
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__")), body=body):
            return body
    return [statement]


def _doctests(block: str) -> Iterator[ast.stmt]:
    """The statements after `>>>`. One that shows a literal result asserts it."""
    with suppress(ValueError):
        for example in doctest.DocTestParser().get_examples(block.replace('"""', "\n").replace("'''", "\n")):
            tree, wanted = parse(example.source), parse(example.want)
            match tree and tree.body, wanted and wanted.body:
                case [ast.Expr(value=ast.Call() as call)], [ast.Expr(value=result)] if _is_literal(result):
                    if not (isinstance(call.func, ast.Name) and call.func.id == "print"):
                        yield ast.Assert(test=ast.Compare(left=call, ops=[ast.Eq()], comparators=[result]), msg=None)
                        continue
            yield from tree.body if tree else ()


def _is_literal(node: ast.expr) -> bool:
    try:
        ast.literal_eval(node)
    except (ValueError, TypeError):
        return False
    return True
