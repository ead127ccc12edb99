"""Classifiers made of fixed class codes, their loss, and their closest rival."""

from orthokit.heads._attach import attach_code_head, attach_linear_head, attach_osl_head, to_linear
from orthokit.heads._code_head import CodeHead, default_sharpness
from orthokit.heads._ensemble import CodeEnsemble, joint_length
from orthokit.heads._kinds import head_kind
from orthokit.heads._loss import DEFAULT_BETA, CodeLoss
from orthokit.heads._osl import OSLHead
from orthokit.operators import find_classifiers, scores_of
