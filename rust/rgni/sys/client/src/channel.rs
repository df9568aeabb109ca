// SPDX-License-Identifier: GPL-2.0

//! Management channels: small datagrams (MADs) that need no connection.

use core::mem::transmute;
use core::ptr;

use kernel::error::to_result;
use kernel::prelude::*;
use kernel::time::Delta;

use crate::bindings;

/// The lowest attribute that a module may send.
pub const FIRST_ATTRIBUTE: u16 = bindings::RGNI_FIRST_ATTRIBUTE as u16;
/// The status of the answer to a question that no filter of the peer's matched.
pub const UNSUPPORTED: u16 = bindings::RGNI_MAD_UNSUPPORTED as u16;

/// What a MAD is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Method {
    /// Asks for a value.
    Get = bindings::RGNI_MAD_GET as u8,
    /// Changes one.
    Set = bindings::RGNI_MAD_SET as u8,
    /// Has no answer.
    Send = bindings::RGNI_MAD_SEND as u8,
    /// Answers a Get or a Set.
    GetResponse = bindings::RGNI_MAD_GET_RESPONSE as u8,
}

/// A management datagram.
#[derive(Clone, Copy)]
pub struct Mad(bindings::rgni_mad);

impl Mad {
    /// `EINVAL` for more than 128 bytes of data. An answer repeats `tid`.
    pub fn new(
        method: Method,
        attribute: u16,
        tid: u32,
        destination: u32,
        data: &[u8],
    ) -> Result<Self> {
        let header = bindings::rgni_mad_header {
            method: method as u8,
            attribute: attribute.to_be(),
            tid: tid.to_be(),
            ..Default::default()
        };
        Self::with(header, destination, data)
    }

    fn with(header: bindings::rgni_mad_header, destination: u32, data: &[u8]) -> Result<Self> {
        let mut mad = bindings::rgni_mad {
            header,
            destination,
            len: data.len().try_into()?,
            ..Default::default()
        };
        mad.data
            .get_mut(..data.len())
            .ok_or(EINVAL)?
            .copy_from_slice(data);
        Ok(Self(mad))
    }

    /// The answer to a Get or a Set that arrived. `EINVAL` for anything else.
    pub fn answer(&self, status: u16, data: &[u8]) -> Result<Self> {
        if !(self.is(Method::Get) || self.is(Method::Set)) {
            return Err(EINVAL);
        }
        let header = bindings::rgni_mad_header {
            method: Method::GetResponse as u8,
            status: status.to_be(),
            ..self.0.header
        };
        Self::with(header, self.0.source, data)
    }

    /// Whether it has this method.
    pub fn is(&self, method: Method) -> bool {
        self.0.header.method == method as u8
    }

    /// Its attribute.
    pub fn attribute(&self) -> u16 {
        u16::from_be(self.0.header.attribute)
    }

    /// Its transaction id.
    pub fn tid(&self) -> u32 {
        u32::from_be(self.0.header.tid)
    }

    /// The status of an answer.
    pub fn status(&self) -> u16 {
        u16::from_be(self.0.header.status)
    }

    /// The address that it came from.
    pub fn source(&self) -> u32 {
        self.0.source
    }

    /// Its data.
    pub fn data(&self) -> &[u8] {
        self.0.data.get(..self.0.len as usize).unwrap_or_default()
    }
}

/// Where a record comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Kind {
    /// The network.
    External = bindings::RGNI_RECORD_EXTERNAL,
    /// [`Channel::inject`].
    Internal = bindings::RGNI_RECORD_INTERNAL,
    /// It is a Get or a Set of this node's that had no answer in time.
    Error = bindings::RGNI_RECORD_ERROR,
}

/// An entry of a channel's queue.
#[derive(Clone, Copy)]
pub struct Record {
    /// Where it comes from.
    pub kind: Kind,
    /// The MAD.
    pub mad: Mad,
}

impl Record {
    fn from_c(raw: &bindings::rgni_record) -> Self {
        let kind = match raw.kind {
            bindings::RGNI_RECORD_EXTERNAL => Kind::External,
            bindings::RGNI_RECORD_INTERNAL => Kind::Internal,
            _ => Kind::Error,
        };
        let mad = Mad(raw.mad);
        Self { kind, mad }
    }
}

/// Tests that must all pass. The default has none, and needs one.
#[derive(Clone, Copy, Default)]
pub struct Filter {
    /// What the header must have where `mask` has ones, in wire order.
    pub value: [u8; 24],
    /// The bits that count.
    pub mask: [u8; 24],
    /// `None` is any but [`Kind::Error`].
    pub kind: Option<Kind>,
    /// Asked last, under the lock of all channels. It must not call this crate.
    pub admit: Option<fn(&Record) -> bool>,
    /// Each record that is queued through it takes a user, so that it serves once.
    pub once: bool,
}

impl Filter {
    /// Tests the method and the attribute.
    pub fn of(method: Method, attribute: u16) -> Self {
        Self::default()
            .with(3, &[method as u8])
            .with(16, &attribute.to_be_bytes())
    }

    /// Also tests the transaction id.
    pub fn with_tid(self, tid: u32) -> Self {
        self.with(12, &tid.to_be_bytes())
    }

    fn with(mut self, at: usize, bytes: &[u8]) -> Self {
        self.value[at..][..bytes.len()].copy_from_slice(bytes);
        self.mask[at..][..bytes.len()].fill(u8::MAX);
        self
    }
}

/// Names a filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FilterId(u64);

/// What has happened to a channel. `include/rgni_channel.h` describes the fields.
pub type ChannelCounters = bindings::rgni_channel_counters;

/// # Safety
///
/// `context` must be a `fn(&Record) -> bool`, and `record` be valid.
unsafe extern "C" fn admit(context: *mut c_void, record: *const bindings::rgni_record) -> bool {
    // SAFETY: By the caller's promise.
    let (admit, record) = unsafe {
        (
            transmute::<*mut c_void, fn(&Record) -> bool>(context),
            &*record,
        )
    };
    admit(&Record::from_c(record))
}

/// A bounded queue of the records that its filters match. Dropping it closes it.
///
/// MADs may be lost, repeated or reordered. They go on during a quiesce.
pub struct Channel(u64);

impl Channel {
    /// Opens a channel on the port of one of this node's addresses, for `depth` records.
    pub fn open(name: &CStr, address: u32, depth: u32) -> Result<Self> {
        let config = bindings::rgni_channel_config {
            name: name.as_char_ptr(),
            address,
            depth,
            reserved: 0,
        };
        let mut number = 0;
        // SAFETY: The name outlives the call.
        to_result(unsafe { bindings::rgni_channel_open(&config, &mut number) })?;
        Ok(Self(number))
    }

    /// Ends every wait with `ESHUTDOWN`. Later calls fail with `EBADF`.
    pub fn close(&self) {
        // SAFETY: A number that is stale is refused.
        unsafe { bindings::rgni_channel_close(self.0) };
    }

    /// Adds a filter, which is tried before the older ones, or a user to an equal one.
    pub fn add_filter(&self, filter: &Filter) -> Result<FilterId> {
        // SAFETY: Any bytes are a header, which has only integers.
        let header = |bytes| unsafe { transmute::<[u8; 24], bindings::rgni_mad_header>(bytes) };
        let raw = bindings::rgni_filter {
            value: header(filter.value),
            mask: header(filter.mask),
            kind: filter
                .kind
                .map_or(bindings::RGNI_RECORD_ANY, |it| it as u32),
            flags: crate::flags([(filter.once, bindings::RGNI_FILTER_ONCE)]),
            admit: filter.admit.and(Some(admit)),
            context: filter.admit.map_or(ptr::null_mut(), |it| it as *mut c_void),
            ..Default::default()
        };
        let mut id = 0;
        // SAFETY: The context is what `admit` expects. Both are code of this module, at whose
        // unloading rgni closes the channel if it was forgotten.
        to_result(unsafe { bindings::rgni_channel_add_filter(self.0, &raw, &mut id) })?;
        Ok(FilterId(id))
    }

    /// Takes a user from a filter, which goes with its last. With `purge`, so do the waiting
    /// records that it matches and no other filter does.
    pub fn remove_filter(&self, filter: FilterId, purge: bool) -> Result {
        // SAFETY: Numbers that are stale are refused.
        to_result(unsafe { bindings::rgni_channel_remove_filter(self.0, filter.0, purge) })
    }

    /// Sends a MAD once. A question with a `timeout` becomes a [`Kind::Error`] record unless it
    /// is answered by then.
    pub fn send(&self, mad: &Mad, timeout: Option<Delta>) -> Result {
        let milliseconds = timeout.map_or(0, |it| it.as_millis().max(1)).try_into()?;
        // SAFETY: The MAD outlives the call.
        to_result(unsafe { bindings::rgni_channel_send(self.0, &mad.0, milliseconds) })
    }

    /// Hands a MAD to this node's own channels, and returns the number of copies.
    pub fn inject(&self, mad: &Mad) -> Result<u32> {
        // SAFETY: The MAD outlives the call.
        let copies = unsafe { bindings::rgni_channel_inject(self.0, &mad.0) };
        to_result(copies).map(|()| copies.unsigned_abs())
    }

    /// Takes the oldest record, and waits for one if need be.
    ///
    /// Fails with `ETIMEDOUT`, `ESHUTDOWN` or `EINTR`.
    pub fn receive(&self, timeout: Option<Delta>) -> Result<Record> {
        let (mut raw, deadline) = (bindings::rgni_record::default(), crate::deadline(timeout));
        // SAFETY: `raw` may be written.
        to_result(unsafe { bindings::rgni_channel_receive(self.0, &mut raw, deadline) })?;
        Ok(Record::from_c(&raw))
    }

    /// What has happened to it.
    pub fn counters(&self) -> Result<ChannelCounters> {
        let mut counters = ChannelCounters::default();
        // SAFETY: `counters` may be written.
        to_result(unsafe { bindings::rgni_channel_counters(self.0, &mut counters) })?;
        Ok(counters)
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.close();
    }
}
