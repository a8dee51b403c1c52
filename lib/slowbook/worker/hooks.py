"""The functions that slowbook patches, as "module:Class.function". Add-ons list their own."""

_LOADERS = ("torch.utils.data:DataLoader", "torchdata.stateful_dataloader:StatefulDataLoader")
LOADER_MADE = tuple(name + ".__init__" for name in _LOADERS)
LOADER_ITERATED = tuple(name + ".__iter__" for name in _LOADERS)
# These fetch a batch ahead, so the job's batches are the ones that they give out.
LOADER_WRAPPER_ITERATED = (
    "accelerate.data_loader:DataLoaderShard.__iter__",
    "accelerate.data_loader:DataLoaderDispatcher.__iter__",
)
THREADS_SET = "torch:set_num_threads"
