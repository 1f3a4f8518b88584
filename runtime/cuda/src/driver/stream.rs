//! Work in order on the device: copies, events and graphs.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result};
use bytemuck::Pod;
use cudarc::driver::result::{self, event, graph, stream};
use cudarc::driver::sys;

use super::error::DriverResult;
use super::gpu::Gpu;
use super::memory::DeviceMemory;

/// Errors of queued work surface when the host waits for it.
const FINISH: &str = "finish work on the GPU";

pub(crate) struct Stream {
    gpu: Gpu,
    pub(super) handle: sys::CUstream,
}

// SAFETY: a stream is not tied to a thread.
unsafe impl Send for Stream {}
// SAFETY: the driver serialises calls on it.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let handle =
            stream::create(stream::StreamKind::NonBlocking).or_cannot("create a stream")?;
        Ok(Self { gpu: gpu.clone(), handle })
    }

    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { stream::synchronize(self.handle) }.or_cannot(FINISH)
    }

    /// Starts copying `from`, which is [`Pinned`](super::memory::Pinned) memory.
    ///
    /// # Safety
    /// `from` must not be touched until the stream has passed this point.
    pub unsafe fn upload(&self, from: &[u8], to: &DeviceMemory, offset: usize) -> Result<()> {
        // SAFETY: the range is checked, and the caller leaves the source alone.
        unsafe { result::memcpy_htod_async(to.range(offset, from.len()), from, self.handle) }
            .or_cannot("copy to the GPU")
    }

    /// Starts filling `to`, which is [`Pinned`](super::memory::Pinned) memory.
    ///
    /// # Safety
    /// `to` must not be touched until the stream has passed this point.
    pub unsafe fn download(&self, from: &DeviceMemory, offset: usize, to: &mut [u8]) -> Result<()> {
        let from = from.range(offset, to.len());
        // SAFETY: the range is checked, and the caller leaves the target alone.
        unsafe { result::memcpy_dtoh_async(to, from, self.handle) }.or_cannot("copy from the GPU")
    }

    /// Copies to the start of `to`, and waits.
    pub fn write<T: Pod>(&self, from: &[T], to: &DeviceMemory) -> Result<()> {
        self.write_at(from, to, 0)
    }

    /// The same, over the values from the `first` on.
    pub fn write_at<T: Pod>(&self, from: &[T], to: &DeviceMemory, first: usize) -> Result<()> {
        let to = to.range(first * size_of::<T>(), size_of_val(from));
        // SAFETY: the range is checked, and the source is borrowed until the copy has ended.
        unsafe { result::memcpy_htod_async(to, from, self.handle) }.or_cannot("copy to the GPU")?;
        self.synchronize()
    }

    /// Waits, and returns those values.
    pub fn read<T: Pod>(&self, from: &DeviceMemory, range: Range<usize>) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); range.len()];
        let from = from.range(range.start * size_of::<T>(), size_of_val(&values[..]));
        // SAFETY: the range is checked, and the target is not used until the copy has ended.
        unsafe { result::memcpy_dtoh_async(&mut values, from, self.handle) }
            .or_cannot("copy from the GPU")?;
        self.synchronize().map(|()| values)
    }

    /// Copies the start of `from` over a range of `to`.
    pub fn copy(&self, from: &DeviceMemory, to: &DeviceMemory, range: Range<usize>) -> Result<()> {
        let len = range.len();
        let from = from.range(0, len);
        let to = to.range(range.start, len);
        // SAFETY: the ranges are checked.
        unsafe { result::memcpy_dtod_async(to, from, len, self.handle) }
            .or_cannot("copy within the GPU")
    }

    pub fn fill(&self, memory: &DeviceMemory, range: Range<usize>, byte: u8) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let start = memory.range(range.start, range.len());
        // SAFETY: the range is checked.
        unsafe { result::memset_d8_async(start, byte, range.len(), self.handle) }
            .or_cannot("fill GPU memory")
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { event::record(event.handle, self.handle) }.or_cannot("record an event")
    }

    /// Makes a graph of what `issue` puts on this stream, without running it.
    pub fn capture(&self, issue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        // What other threads do meanwhile is no concern of the capture.
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is alive.
        unsafe { stream::begin_capture(self.handle, mode) }.or_cannot("start a graph capture")?;
        let issued = issue();
        // SAFETY: as above. A capture that has failed must be ended too.
        let captured = unsafe { stream::end_capture(self.handle) };
        let captured = match captured.or_cannot("capture a graph") {
            Ok(captured) => captured,
            Err(error) => return issued.and(Err(error)),
        };
        let graph = issued.and_then(|()| {
            let mut handle = std::ptr::null_mut();
            // SAFETY: the graph is alive, and the pointer is to a local.
            let made = unsafe { sys::cuGraphInstantiateWithFlags(&mut handle, captured, 0) };
            made.result().or_cannot("instantiate a graph")?;
            Ok(Graph { gpu: self.gpu.clone(), handle })
        });
        // SAFETY: the instance does not refer to the graph that it was made from.
        unsafe { graph::destroy(captured) }.or_cannot("free a graph")?;
        let graph = graph?;
        // SAFETY: both are alive. Uploading it now spares its first step the time and the memory.
        unsafe { graph::upload(graph.handle, self.handle) }.or_cannot("upload a graph")?;
        Ok(graph)
    }

    /// # Safety
    /// Everything that the captured work refers to must be alive.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { graph::launch(graph.handle, self.handle) }.or_cannot("launch a graph")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. Queued work still completes.
        self.gpu.release(|| unsafe { stream::destroy(self.handle) });
    }
}

pub(crate) struct Graph {
    gpu: Gpu,
    handle: sys::CUgraphExec,
}

// SAFETY: a graph is not tied to a thread, and not being `Sync` it has one user at a time.
unsafe impl Send for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once. A launch that is under way still completes.
        self.gpu.release(|| unsafe { graph::exec_destroy(self.handle) });
    }
}

pub(crate) struct Event {
    gpu: Gpu,
    handle: sys::CUevent,
}

// SAFETY: an event is not tied to a thread.
unsafe impl Send for Event {}

impl Event {
    /// A thread that waits for it sleeps. The next step is queued already, so waking late is free.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC;
        Ok(Self { gpu: gpu.clone(), handle: event::create(flags).or_cannot("create an event")? })
    }

    /// Returns at once if it has never been recorded.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { event::synchronize(self.handle) }.or_cannot(FINISH)
    }

    /// The device's time between two events that it has passed.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        type ElapsedTime =
            unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
        let mut milliseconds = 0.0;
        // SAFETY: that is its signature, and both events are alive. cudarc would call a later
        // version of the function, which drivers before CUDA 12.8 do not have.
        let status = unsafe {
            let function = sys::culib().get::<ElapsedTime>(c"cuEventElapsedTime");
            let function = function.context("the NVIDIA driver has no cuEventElapsedTime")?;
            function(&mut milliseconds, earlier.handle, self.handle)
        };
        status.result().or_cannot("time work on the GPU")?;
        Ok(Duration::try_from_secs_f32(milliseconds / 1e3).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        self.gpu.release(|| unsafe { event::destroy(self.handle) });
    }
}
