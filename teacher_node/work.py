"""Old names, until their callers have switched."""

from functools import partial

from teacher_node.handlers import handle
from teacher_node.handlers.checks import checked_model as checked_model
from teacher_node.handlers.checks import checked_student as checked_student
from teacher_node.kernel.work import Context as Context
from teacher_node.kernel.work import bounded_work

prepare = partial(bounded_work, handle)
