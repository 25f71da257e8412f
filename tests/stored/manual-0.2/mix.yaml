rank_index_map: [0, 1]
dataset_setting:
  - dataset_kwargs: {data: clips.csv, bucket_configs: {16x16: {2: [1.0, 2]}}}
    get_prompt_module: my_data
    get_prompt_func: caption
    get_prompt_frame_spans_func: spans
  - dataset_target: my_data.Greys
    dataset_kwargs: {count: 8}
    loss_weight: 0.5
    dataloader_kwargs: {num_workers: 0, batch_size: 2}
