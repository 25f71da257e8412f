"""Caption functions and a dataset class, written to the description in 0.2's manual."""

import torch


def caption(record):
    return f"{record['caption']}, by {record['author']}"


def spans(record):
    return [(0, 3, f"the start of {record['path']}")]


class Greys(torch.utils.data.Dataset):
    def __init__(self, get_prompt_func, get_prompt_frame_spans_func, partition_id, num_partitions, count):
        self.levels = range(count)[partition_id::num_partitions]

    def __len__(self):
        return len(self.levels)

    def __getitem__(self, index):
        return {"video": torch.full((3, 2, 16, 16), 30 * self.levels[index], dtype=torch.uint8), "text": "grey"}
