"""The gradient of a batch's loss, accumulated over micro-batches, threads and processes."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from oneshot.data.queries import AnswerIndex
from oneshot.features import SampledQueries
from oneshot.models.micro_batch import get_micro_batch_size
from oneshot.runtime.chunking import split_by_size
from oneshot.runtime.distributed import SINGLE_PROCESS, DistributedContext
from oneshot.runtime.seeding import RandomStream, create_rng
from oneshot.training.edge_masking import MaskingRound
from oneshot.training.loss import Loss


def compute_gradients(
    loss: Loss,
    masking_round: MaskingRound,
    query_indices: np.ndarray,
    *,
    known_answer_index: AnswerIndex,
    sample_chunk: Callable[[slice], SampledQueries],
    seed: int,
    step: int,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> float:
    """Sets `grad` of each parameter of `loss.model` to the gradient of a batch's mean loss.

    The batch is divided among the processes, and then into chunks. One thread takes a chunk through subgraph
    sampling and the forward and backward passes, in micro-batches that fit in memory. Threads use
    `torch.autograd.grad`, because `backward` would make them race on `parameter.grad`.

    Args:
        loss: The loss, which holds the model.
        masking_round: The round that the batch belongs to.
        query_indices: The batch, one of `masking_round.batches`.
        known_answer_index: The answers in the whole training split, which are never negatives.
        sample_chunk: Returns the queries in a slice of the batch, with their subgraphs.
        seed: The seed of the run.
        step: The index of the optimizer step. With `seed`, it determines all random draws.
        distributed: The processes that share the batch.

    Returns:
        The mean loss over the target answers of the whole batch.
    """
    context = masking_round.context
    parameters = list(loss.model.parameters())
    step_rng = create_rng(seed, RandomStream.TRAINING_STEP, step)
    _, _, answers = masking_round.get_targets(query_indices, step_rng)
    num_targets = sum(map(len, answers))

    # Every partial result is a list of the loss and then the gradients, so that one sum covers them all.
    def differentiate_micro_batches(chunk: slice) -> Iterator[list[Tensor]]:
        rng = create_rng(seed, RandomStream.TRAINING_STEP, step, chunk.start)
        queries = sample_chunk(chunk)
        chunk_answers = answers[chunk]
        size = get_micro_batch_size(loss.model, context, extra_bytes_per_query=loss.extra_bytes_per_query)
        for rows in split_by_size(len(chunk_answers), size):
            loss_sum = loss.compute_loss(
                masking_round, queries[rows], chunk_answers[rows], known_answer_index, rng
            )
            yield _differentiate_loss(loss_sum / num_targets, parameters)

    @torch.enable_grad()
    def differentiate_chunk(chunk: slice) -> list[Tensor]:
        return _sum_tensor_lists(differentiate_micro_batches(chunk))

    chunk_results = context.chunk_runner.map_chunks(differentiate_chunk, len(query_indices), distributed)
    if chunk_results:
        local_result = _sum_tensor_lists(chunk_results)
    else:  # The batch has fewer queries than there are processes, and none for this one.
        local_result = [parameters[0].new_zeros(()), *map(torch.zeros_like, parameters)]
    mean_loss, *gradients = distributed.all_reduce_sum(local_result)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.contiguous()
    return float(mean_loss)


def _differentiate_loss(loss_value: Tensor, parameters: list[torch.nn.Parameter]) -> list[Tensor]:
    """Returns the detached `loss_value`, followed by its gradient with respect to each parameter."""
    return [loss_value.detach(), *torch.autograd.grad(loss_value, parameters)]


def _sum_tensor_lists(tensor_lists: Iterable[list[Tensor]]) -> list[Tensor]:
    """Adds one or more lists of tensors elementwise, consuming one list at a time."""
    iterator = iter(tensor_lists)
    total = next(iterator)
    for tensors in iterator:
        total = list(torch._foreach_add(total, tensors))
    return total
