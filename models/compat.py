"""Release 0.1's import paths, names and keywords, so that a copy of one of its scripts still runs.

Nothing else in nanoreel uses them, and a reader can skip this file. To update an old script, look its
imports up in the three tables.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# The modules of release 0.1 that have moved.
MOVED_MODULES = {
    "data.augment": "data.clips",
    "data.bucket_file": "data.buckets",
    "data.flags": "data.cli.flags",
    "data.given": "data.cli.sample_inputs",
    "data.json_lines": "data.formats.parsers",
    "data.manifest": "data.formats.manifest",
    "data.media": "data.formats.media",
    "data.mix_file": "data.mix",
    "data.open_sora_config": "data.cli.open_sora",
    "data.people_scan": "data.people",
    "data.pictures": "data.formats.images",
    "data.plan": "data.cli.plan",
    "data.pose_map": "data.keypoints",
    "data.probe": "data.formats.probe",
    "data.reading": "data.loader",
    "data.report": "data.cli.report",
    "data.requests": "data.cli.sample_inputs",
    "data.resolutions": "data.buckets",
    "data.run": "data.cli.log",
    "data.sampler": "data.loader",
    "data.search_file": "data.cli.bucket_search",
    "data.tables": "data.formats.parsers",
    "data.text_files": "data.formats.parsers",
    "data.timing": "data.cli.log",
    "data.user_dataset": "data.mix",
    "data.videos": "data.formats.videos",
    "data.windows": "data.clips",
    "data.writer": "data.formats.writer",
    "models.autoencoder": "models.vae.base",
    "models.batch_search": "data.cli.bucket_search",
    "models.checkpoint": "models.runtime.checkpoint",
    "models.conditioning": "models.text_to_video",
    "models.devices": "models.runtime.distributed",
    "models.diffusion_head": "models.mar",
    "models.dit_choices": "models.presets.dit",
    "models.dit_presets": "models.presets.dit",
    "models.draws": "models.runtime.rng",
    "models.ema": "models.runtime.ema",
    "models.encoding": "models.text_encoder",
    "models.exchange": "models.sequence_parallel",
    "models.frame_masks": "models.diffusion",
    "models.frames_to_video": "models.mar",
    "models.gaussian": "models.diffusion",
    "models.iddpm": "models.diffusion",
    "models.kl_vae": "models.vae.kl",
    "models.lpips": "models.metrics",
    "models.mar_choices": "models.presets.mar",
    "models.mar_presets": "models.presets.mar",
    "models.memory": "models.runtime.distributed",
    "models.messages": "models.runtime.console",
    "models.open_sora": "models.presets.open_sora",
    "models.patch_vae": "models.vae.patch",
    "models.pidm": "models.presets.pose",
    "models.pose_diffusion": "models.pose_unet",
    "models.pose_presets": "models.presets.pose",
    "models.pretrained": "models.runtime.pretrained",
    "models.prompts": "models.text_to_video",
    "models.ranks": "models.runtime.distributed",
    "models.resume": "models.runtime.checkpoint",
    "models.rflow": "models.diffusion",
    "models.sharded": "models.runtime.checkpoint",
    "models.text": "models.text_encoder",
    "models.tile_vae": "models.vae.tile",
    "models.uva": "models.presets.mar",
    "models.vae_files": "models.presets.vae",
    "models.vae_loss": "models.metrics",
    "models.vae_presets": "models.presets.vae",
    "models.video_vae": "models.vae.video",
    "models.weights": "models.runtime.weights",
}

# For each module of release 0.1, as old=new, the names that its file of today lacks. Those that it only
# imported count too. A new name with dots is in another module, and one that ends in a dot is a module.
MOVED_NAMES = {
    "data.augment": "Augmented=AugmentedDataset",
    "data.bucket_file": (
        "ast=ast. json=json. warnings=warnings. read_text=data.formats.parsers.read_text Table=BucketTable "
        "no_repeats=unique_dict literal=data.formats.parsers.parse_literal "
        "parse_settings=data.formats.parsers.parse_settings to_table=parse_bucket_table "
        "to_bucket=parse_bucket to_buckets=parse_buckets"
    ),
    "data.buckets": (
        "NEVER=MIN_PROBABILITY one_size=single_size_buckets chances=bucket_probabilities "
        "by_shape=group_by_shape reachable=reachable_shapes"
    ),
    "data.cache": (
        "reachable=reachable_shapes Clips=ClipDataset Reading=DataShard Shapes=ShapesDataset Draws=BatchRNG "
        "progress=progress_bar say=print0 own_storage=compact_cpu_copy Cached=CachedDataset "
        "through_cache=fill_cache zipfile=zipfile."
    ),
    "data.clips": (
        "locate=find_path stamp=file_stamp probe_of=probe_from_record mismatch=describe_mismatch "
        "late_probe=cached_probe Clips=ClipDataset"
    ),
    "data.figures": (
        "one_size=single_size_buckets generator=make_generator draw=draw_figure Figures=FiguresDataset "
        "is_right=matches_figure"
    ),
    "data.given": "flags=data.flags. locate=find_path blaming=as_unreadable read_given=read_cond_frames",
    "data.json_lines": "read_lines=read_jsonl",
    "data.keypoints": "ORDERS=JOINT_ORDERS FAR=MAX_COORDINATE",
    "data.loader": (
        "Order=BatchSpec fixed_orders=fixed_batch_specs orders=batch_specs send=to_device "
        "generator=make_generator some=list_some contextlib=contextlib. "
        "first_videos=data.previews.preview_videos fitting_clips=data.previews.clips_for_pca "
        "single_batches=data.previews.single_batches clips_for_pca=data.previews.clips_for_pca "
        "preview_videos=data.previews.preview_videos preview_captions=data.previews.preview_captions "
        "true_clips=data.previews.true_clips preview_shape=data.previews.preview_shape "
        "describe_plan=data.cli.plan.describe_plan describe_captions=data.cli.plan.describe_captions"
    ),
    "data.manifest": (
        "kind_of=media_kind numbered=numbered_frames lines_of=iter_lines say=print0 some=list_some "
        "folded=fold_case folded_names=names_by_folded_case locate=find_path two_lists=paired_list_rows "
        "pick=first_existing listed_in=folder_manifest_rows"
    ),
    "data.media": "PICTURE=IMAGE_SIGNATURE VIDEO=VIDEO_SIGNATURE kind_of=media_kind blaming=as_unreadable",
    "data.mix": (
        "Reading=DataShard say=print0 some=list_some from_rank_zero=broadcast_object Part=MixDataset "
        "Share=RankAssignment"
    ),
    "data.mix_file": (
        "to_buckets=parse_buckets to_table=parse_bucket_table one_size=single_size_buckets Part=MixDataset "
        "require=import_extra some=list_some mapping=check_mapping number=check_number "
        "imported=import_object to_part=parse_mix_dataset"
    ),
    "data.open_sora_config": (
        "say=print0 SHARED=OPEN_SORA_SHARED_KEYS TRAINING=OPEN_SORA_TRAINING_KEYS "
        "SAMPLING=OPEN_SORA_SAMPLING_KEYS"
    ),
    "data.people": (
        "blaming=as_unreadable shown=to_display_rgb require=import_extra database=open_lmdb "
        "People=PeopleDataset"
    ),
    "data.people_scan": (
        "one_size=single_size_buckets Figures=FiguresDataset locate=find_path blaming=as_unreadable "
        "People=PeopleDataset database=open_lmdb Tally=ScanSummary plain_record=manifest_record "
        "lines_of=iter_lines split=csv_reader progress=progress_bar say=print0 look=probe_photo "
        "shutil=shutil. "
        "held_out=held_out_photos"
    ),
    "data.pictures": (
        "uneven=variable_frame_times frames_of=iter_frames shown=to_display_rgb numbered=numbered_frames"
    ),
    "data.plan": (
        "Path=pathlib.Path NEVER=MIN_PROBABILITY chances=bucket_probabilities Any=typing.Any "
        "counted=pluralize NAMED=data.scan.MAX_FILES_NAMED Tally=data.scan.ScanSummary "
        "Shape=data.buckets.Shape reachable=data.buckets.reachable_shapes "
        "preview_captions=data.previews.preview_captions preview_shape=data.previews.preview_shape"
    ),
    "data.pose_map": "FAR=MAX_DISTANCE city_block=l1_distance_transform",
    "data.probe": "uneven=variable_frame_times",
    "data.reading": (
        "Order=BatchSpec Place=DataPosition fixed_orders=fixed_batch_specs orders=batch_specs "
        "Reading=DataShard"
    ),
    "data.report": "read_lines=read_jsonl short=format_number scaled=rescale",
    "data.requests": "parse_strategy=parse_mask_strategy prompt_at=prompt_for_loop for_each=broadcast_flag",
    "data.resolutions": "VIDEO=VIDEO_AREAS",
    "data.run": (
        "read_lines=read_jsonl checkpoints=list_checkpoints progress=progress_bar require=import_extra "
        "say=print0 some=list_some claim=lock_run_dir"
    ),
    "data.sampler": (
        "by_shape=group_by_shape chances=bucket_probabilities generator=make_generator Place=DataPosition "
        "Order=BatchSpec orders=batch_specs fixed_orders=fixed_batch_specs"
    ),
    "data.scan": (
        "NEVER=MIN_PROBABILITY chances=bucket_probabilities Clips=ClipDataset mismatch=describe_mismatch "
        "probe_of=probe_from_record stamp=file_stamp read_lines=read_jsonl locate=find_path "
        "Tally=ScanSummary Shapes=ShapesDataset progress=progress_bar say=print0 shutil=shutil. "
        "plain_record=manifest_record trust=fill_from_manifest look=fill_from_file records=scan_records "
        "list_source=scan_source split=split_train_val"
    ),
    "data.search_file": (
        "to_bucket=parse_bucket to_table=parse_bucket_table read_lines=read_jsonl some=list_some "
        "to_entry=parse_entry"
    ),
    "data.shapes": (
        "generator=make_generator draw=draw_clip Shapes=ShapesDataset describe=classify_clip "
        "verdict=score_text"
    ),
    "data.tables": "require=import_extra some=list_some lines_of=iter_lines split=csv_reader",
    "data.text_files": (
        "prompt_at=models.text_to_video.prompt_for_loop MARKS=BYTE_ORDER_MARKS western=looks_western "
        "read_prompts=data.cli.sample_inputs.read_prompts"
    ),
    "data.timing": "counted=pluralize say=print0 SETTLING=TRACE_WARMUP_STEPS TRACED=TRACE_STEPS",
    "data.user_dataset": "one_size=single_size_buckets",
    "data.videos": (
        "shown=to_display_rgb uneven=variable_frame_times require=import_extra Stamps=Timestamps "
        "increasing=is_increasing keyframes_of=seekable_keyframes "
        "stamps_from_packets=timestamps_from_packets"
    ),
    "data.windows": "reachable=reachable_shapes Clips=ClipDataset Shapes=ShapesDataset",
    "data.writer": "require=models.runtime.console.import_extra",
    "models.autoencoder": "Draws=BatchRNG joined=concat_in_time",
    "models.batch_search": (
        "TIE=THROUGHPUT_TIE explore=search_batch_sizes fastest=best_throughput_size "
        "nearest=nearest_time_size idle_share=idle_fraction"
    ),
    "models.checkpoint": (
        "merged=merge_lora say=print0 split_like=shard_like whole=full_tensor Weights=StateDict "
        "own_storage=compact_cpu_copy Saved=Checkpoint checkpoints=list_checkpoints "
        "damage=find_corrupt_file sync=fsync_paths zipfile=zipfile."
    ),
    "models.conditioning": "parse_strategy=parse_mask_strategy aligned=align_start",
    "models.devices": "send=to_device",
    "models.diffusion_head": (
        "Gaussian=GaussianDiffusion MODULATION_VALUES=MAX_MODULATION_NUMEL modulation=adaln_modulation"
    ),
    "models.dit_choices": (
        "Saved=Checkpoint autoencoder_of=autoencoder_from_checkpoint choose_settings=choose_model_config"
    ),
    "models.dit_presets": "open_sora=models.open_sora.",
    "models.draws": "send=to_device generator=make_generator Draws=BatchRNG",
    "models.encoding": (
        "Autoencoder=models.vae.base.Autoencoder send=to_device Draws=models.runtime.rng.BatchRNG "
        "add_up=all_reduce_sum encode_video=models.vae.base.encode_video"
    ),
    "models.exchange": (
        "Rehearsal=FakeProcessGroup padded=pad_to_multiple split=split_sequence switch=all_to_all_transpose "
        "gather=gather_sequence add_up=all_reduce_sum"
    ),
    "models.frame_masks": (
        "Draws=BatchRNG KINDS=MASK_KINDS OTHER_NAMES=MASK_ALIASES parse_masks=parse_mask_ratios "
        "given_frames=conditioning_frames draw_masks=sample_frame_masks"
    ),
    "models.frames_to_video": (
        "Draws=BatchRNG Gaussian=GaussianDiffusion from_tokens=unpatchify to_tokens=patchify"
    ),
    "models.gaussian": "kept_timesteps=space_timesteps Gaussian=GaussianDiffusion",
    "models.iddpm": "Draws=BatchRNG Gaussian=GaussianDiffusion",
    "models.kl_vae": "Draws=BatchRNG",
    "models.layers": (
        "WORTH_RECOMPUTING=MIN_CHECKPOINT_NUMEL sinusoid=sinusoidal_embedding recomputed=maybe_checkpoint "
        "recompute=enable_grad_checkpointing functools=functools."
    ),
    "models.lora": "Weights=StateDict Adapted=LoRALinear merged=merge_lora",
    "models.lpips": (
        "Weights=StateDict build=build_with_weights STAGES=VGG_STAGES SHIFT=LPIPS_SHIFT SCALE=LPIPS_SCALE "
        "MIN_SIDE=LPIPS_MIN_SIDE"
    ),
    "models.mar": (
        "send=to_device Gaussian=GaussianDiffusion to_tokens=patchify from_tokens=unpatchify "
        "hidden_count=num_masked_tokens only=select_tokens grid=position_embedding"
    ),
    "models.mar_choices": (
        "Saved=Checkpoint say=print0 autoencoder_of=autoencoder_from_checkpoint "
        "autoencoder_inside=embedded_autoencoder"
    ),
    "models.mar_presets": "uva=models.uva. sized=model_size",
    "models.memory": (
        "Iterator=collections.abc.Iterator is_out_of_memory=models.runtime.console.is_out_of_memory "
        "peak_bytes=peak_memory_bytes memory_margin=data.cli.bucket_search.memory_margin"
    ),
    "models.messages": (
        "say=print0 progress=progress_bar some=list_some counted=pluralize require=import_extra"
    ),
    "models.metrics": (
        "Draws=BatchRNG WINDOW=SSIM_WINDOW on_unit_range=to_unit_range comparisons=reconstruction_previews"
    ),
    "models.open_sora": (
        "Saved=Checkpoint Foreign=ExternalCheckpoint indices=layer_indices "
        "inferring=config_inference_errors ratio_of=infer_mlp_ratio Weights=StateDict "
        "inferred=infer_config_fields settings_of=infer_config read_dit=models.presets.dit.read_dit "
        "check_task=models.runtime.checkpoint.check_task"
    ),
    "models.patch_vae": "Draws=BatchRNG fitted=fit_pca_autoencoder",
    "models.pidm": (
        "Saved=Checkpoint Foreign=ExternalCheckpoint indices=layer_indices "
        "inferring=config_inference_errors Weights=StateDict UNUSED=UNUSED_KEYS inferred=infer_config"
    ),
    "models.pose_diffusion": "Draws=BatchRNG Gaussian=GaussianDiffusion",
    "models.pose_unet": "sinusoid=sinusoidal_embedding zeroed=zero_init matched=repeat_for_guidance",
    "models.presets.dit": (
        "OPEN_SORA_VAE=models.presets.open_sora.VAE OPEN_SORA_SAMPLING=models.presets.open_sora.SAMPLING "
        "OPEN_SORA_TEXT_ENCODER=models.presets.open_sora.TEXT_ENCODER "
        "infer_config=models.presets.open_sora.infer_config "
        "infer_config_fields=models.presets.open_sora.infer_config_fields"
    ),
    "models.pretrained": (
        "Saved=Checkpoint require=import_extra some=list_some Weights=StateDict NESTINGS=STATE_DICT_KEYS "
        "Foreign=ExternalCheckpoint lasting_name=absolute_name find=find_or_download "
        "read_indexed=read_sharded tensors=extract_state_dict indices=layer_indices "
        "inferring=config_inference_errors ratio_of=infer_mlp_ratio task_of=detect_task"
    ),
    "models.prompts": (
        "REPLACEMENTS=CAPTION_REPLACEMENTS clean=clean_caption with_scores=append_scores "
        "prompt_at=prompt_for_loop"
    ),
    "models.ranks": (
        "from_rank_zero=broadcast_object by_key=all_gather_dict signal=signal. "
        "StopSignal=models.runtime.stopping.StopSignal"
    ),
    "models.resume": (
        "Saved=Checkpoint counted=pluralize say=print0 some=list_some FREE=IGNORED_ON_RESUME "
        "differences=config_differences resume_place=resume_position"
    ),
    "models.rflow": "Draws=BatchRNG",
    "models.sharded": "whole=full_tensor split_like=shard_like",
    "models.stdit": (
        "gather=gather_sequence split=split_sequence switch=all_to_all_transpose "
        "recomputed=maybe_checkpoint sinusoid=sinusoidal_embedding"
    ),
    "models.text": (
        "Saved=models.runtime.checkpoint.Checkpoint send=to_device sinusoid=sinusoidal_embedding "
        "require=import_extra say=models.runtime.console.print0 some=list_some lasting_name=absolute_name "
        "STDiTConfig=models.stdit.STDiTConfig text_encoder_of=models.presets.dit.choose_text_encoder "
        "load_text_encoder=models.presets.dit.load_text_encoder"
    ),
    "models.text_to_video": (
        "send=models.runtime.distributed.to_device pad_features=models.text_encoder.pad_features "
        "Draws=BatchRNG clean=clean_caption prompt_at=prompt_for_loop "
        "with_scores=append_scores predictor=guided_predictor overlap=loop_overlap_frames"
    ),
    "models.tile_vae": "Draws=BatchRNG",
    "models.uva": (
        "Saved=Checkpoint say=print0 some=list_some Foreign=ExternalCheckpoint indices=layer_indices "
        "inferring=config_inference_errors ratio_of=infer_mlp_ratio Weights=StateDict "
        "build=build_with_weights SAMPLING=UVA_SAMPLING HEADS=RELEASED_NUM_HEADS UNUSED=UNUSED_KEYS "
        "IMAGE_ONLY=IMAGE_ONLY_KEYS VIDEO_ONLY=VIDEO_ONLY_KEYS VARIANTS=UNSUPPORTED_VARIANTS "
        "inferred=infer_config"
    ),
    "models.vae_files": (
        "Saved=Checkpoint say=print0 Foreign=ExternalCheckpoint indices=layer_indices "
        "inferring=config_inference_errors lasting_name=absolute_name Weights=StateDict "
        "build=build_with_weights own_storage=models.runtime.weights.compact_cpu_copy RENAMES=KEY_RENAMES "
        "INSIDE=EMBEDDED_PREFIXES our_keys=map_keys in_our_form=convert_state_dict "
        "groups_of=check_norm_groups kl_settings=infer_kl_config video_settings=infer_video_config "
        "describe_autoencoder=models.vae.base.describe_autoencoder "
        "autoencoder_of=autoencoder_from_checkpoint"
    ),
    "models.video_vae": "joined=concat_in_time send=to_device Draws=BatchRNG",
    "models.weights": (
        "require=import_extra some=list_some Weights=StateDict flushing=background_fsync Inert=PickleStub "
        "own_storage=compact_cpu_copy build=build_with_weights"
    ),
}  # fmt: skip

# For each function of today, as old=new, the arguments that had another name in release 0.1.
RENAMED_ARGUMENTS: dict[str, str] = {
    "data.cache.fill_cache": "reading=data",
    "data.loader.batch_specs": "ranks=world_size accumulate=grad_accum place=data_position",
    "models.vae.base.frame_by_frame": "at_once=frames_at_once",
    "models.runtime.checkpoint.load_optimizer": "inner=optimizer",
    "models.runtime.checkpoint.save_checkpoint": "about=metadata inner=optimizer",
    "models.presets.dit.choose_autoencoder": "flag=override start=ckpt",
    "models.presets.dit.choose_objective": "flag=override start=ckpt",
    "models.presets.dit.choose_model_config": "start=ckpt",
    "models.diffusion.sample_frame_masks": "chances=mask_ratios",
    "models.mar.patch_size": "settings=config trained=trained_size",
    "models.mar.num_masked_tokens": "places=num_tokens",
    "models.presets.mar.embedded_autoencoder": "start=ckpt",
    "models.presets.mar.choose_autoencoder": "flag=override start=ckpt",
    "models.presets.mar.model_size": "heads=num_heads",
    "models.presets.open_sora.infer_config": "found=loaded",
    "models.presets.dit.read_dit": "found=loaded",
    "models.presets.pose.read_pose": "found=loaded",
    "models.runtime.pretrained.detect_task": "found=loaded",
    "models.runtime.checkpoint.check_task": "saved=ckpt",
    "models.runtime.checkpoint.check_same_model": "saved=old_config",
    "models.runtime.checkpoint.resume_position": "old=old_state new=new_state",
    "models.presets.dit.choose_text_encoder": "instead=override",
    "models.presets.dit.load_text_encoder": "start=ckpt instead=override",
    "models.presets.mar.infer_config": "heads=num_heads",
    "models.presets.mar.read_mar": "found=loaded heads=num_heads",
    "models.presets.mar.build_mar": "start=ckpt",
    "models.presets.vae.infer_kl_config": "at=prefix",
    "models.presets.vae.build_autoencoder": "described=vae_config",
    "models.presets.vae.original_keys": "start=ckpt",
    "models.presets.vae.autoencoder_from_checkpoint": "saved=ckpt instead=override",
    "models.runtime.weights.build_with_weights": "make=constructor",
}  # fmt: skip

PACKAGE = __name__.removesuffix("models.compat")  # "nanoreel." in the installed package, else empty


def parse_pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


def moved_names(module: str) -> dict[str, str]:
    return parse_pairs(MOVED_NAMES.get(module.removeprefix(PACKAGE), ""))


def new_home(module: str) -> ModuleType:
    return importlib.import_module(MOVED_MODULES.get(module.removeprefix(PACKAGE), module))


def resolve(module: str, name: str) -> tuple[ModuleType, str]:
    """The module that now holds `module.name` of release 0.1, and its name there."""
    other_module, _, new_name = moved_names(module).get(name, name).rpartition(".")
    return importlib.import_module(other_module) if other_module else new_home(module), new_name


@functools.cache
def with_old_keywords(function: Callable[..., Any], module: str, name: str) -> Callable[..., Any]:
    """The function under its signature of release 0.1, where it was `module.name`."""
    new_keywords = parse_pairs(RENAMED_ARGUMENTS.get(f"{function.__module__}.{function.__name__}", ""))
    if not new_keywords or hasattr(function, "__signature__"):
        return function

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{new_keywords.get(key, key): value for key, value in kwargs.items()})

    old_keywords = {new: old for old, new in new_keywords.items()}
    signature = inspect.signature(function)
    parameters = [p.replace(name=old_keywords.get(p.name, p.name)) for p in signature.parameters.values()]
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapper.__module__ = module  # with the next line, where pickle looks for it
    wrapper.__qualname__ = name
    return wrapper


class OldModule(ModuleType):
    """Forwards getting, setting and deleting a name of release 0.1 to where it is now, so `mock.patch` works too."""

    def forwards(self, name: str) -> bool:
        has_moved = self.__name__.removeprefix(PACKAGE) in MOVED_MODULES
        return not name.startswith("__") and (has_moved or name in moved_names(self.__name__))

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [key for key in dir(self) if not key.startswith("_")]
        if not self.forwards(name):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, new_name = resolve(self.__name__, name)
        value = getattr(module, new_name) if new_name else module
        return with_old_keywords(value, self.__name__, name) if inspect.isfunction(value) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if self.forwards(name):
            setattr(*resolve(self.__name__, name), value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self.forwards(name):
            delattr(*resolve(self.__name__, name))
        else:
            super().__delattr__(name)

    def __dir__(self) -> list[str]:
        home = new_home(self.__name__)
        return [*(vars(home) | moved_names(home.__name__) | moved_names(self.__name__))]


def keep_old_names(module: str) -> None:
    """Called at the end of a file that has kept its path, but not all of its names."""
    sys.modules[module].__class__ = OldModule


class OldModuleFinder:
    """The last finder on sys.meta_path, so Python asks it only for modules that have no file."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.removeprefix(PACKAGE) in MOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        new_home(module.__name__)


sys.meta_path.append(OldModuleFinder())  # type: ignore[arg-type]
if PACKAGE:  # the files import each other as `models` and `data`
    sys.path.append(str(Path(__file__).parents[1]))
