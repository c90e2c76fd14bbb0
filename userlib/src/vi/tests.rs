use lanai_hal::Span;
use lanai_transport::cm::{CmMessage, CmMessageKind};
use lanai_transport::{Cause, Endpoint, ViIndex, WorkRequest, record};
use zerocopy::{FromBytes, IntoBytes};

use super::attributes::{Discriminator, State, ViAddr, ViAttributes};
use super::cm::manager::ConnectionManager;
use super::cm::message::{RemoteVi, build_message};
use super::connection::ConnectAttempt;
use super::descriptor::{Data, Descriptor};
use super::notifications::Queue;
use super::table::ViTable;
use crate::buffer::owned::Buffer;
use crate::context::TxContext;
use crate::error::Error;
use crate::fault::{EventError, Fault};
use crate::memory::attributes::{MemoryAttributes, MemoryHandle, Segment};
use crate::mock_engine::{MockEngine, PEER_MAC};

const REMOTE_ENDPOINT: Endpoint = Endpoint::vi(ViIndex(5), 1);

struct Fixture {
    engine: MockEngine,
    tx: TxContext,
    vis: ViTable,
    manager: ConnectionManager,
}

impl Fixture {
    fn new() -> Fixture {
        let (engine, tx) = MockEngine::start();
        Fixture { engine, tx, vis: ViTable::new(0), manager: ConnectionManager::default() }
    }

    fn create_connected_vi(&mut self) -> ViIndex {
        let index = self.vis.insert(ViAttributes::default(), [None; 2]).unwrap();
        let (vi, mut cx) = self.vis.borrow(&mut self.tx, index);
        vi.bind(&mut cx, PEER_MAC);
        let address = ViAddr::new(PEER_MAC, "service");
        let remote = RemoteVi { address, endpoint: REMOTE_ENDPOINT, attributes: ViAttributes::default() };
        assert!(vi.connection_mut().handle_accept(cx.tx, &remote));
        index
    }

    /// Passes the manager a message from the remote VI to `target`, or to the listener "service".
    fn receive_cm_message(&mut self, kind: CmMessageKind, target: Endpoint) {
        let message = build_message(kind, REMOTE_ENDPOINT, target, &ViAttributes::default());
        let mut bytes = message.with_discriminators(b"client", b"service").as_bytes().to_vec();
        self.manager.handle_message(&mut self.tx, &mut self.vis, PEER_MAC, Span::from(&mut bytes[..]));
    }

    fn take_sent_cm_kinds(&mut self) -> Vec<CmMessageKind> {
        let kinds = self.engine.take_requests().into_iter().filter_map(|request| {
            let WorkRequest::SendInline(_, payload) = request else { return None };
            CmMessageKind::from_repr(CmMessage::read_from_bytes(&payload.to_vec()).ok()?.kind)
        });
        kinds.collect()
    }
}

fn encode_records(payloads: &[&[u8]]) -> Vec<u8> {
    payloads
        .iter()
        .flat_map(|payload| [&record::encode_header(payload.len(), None), *payload].concat())
        .collect()
}

#[test]
fn records_complete_receives_in_order_and_excess_record_is_rejected() {
    let mut fixture = Fixture::new();
    let index = fixture.create_connected_vi();
    let (vi, mut cx) = fixture.vis.borrow(&mut fixture.tx, index);
    for context in 0..2 {
        vi.post_receive(&mut cx, Buffer::from(vec![0; 8]).into(), context).unwrap();
    }
    let mut records = encode_records(&[b"first", b"second"]);
    vi.handle_records(&mut cx, Span::from(&mut records[..])).unwrap();
    for (context, expected) in [(0, &b"first"[..]), (1, b"second")] {
        let completion = vi.take_completion(&mut cx, Queue::Receive).unwrap();
        assert_eq!((completion.context, &completion.into_buffer().unwrap()[..]), (context, expected));
    }
    let result = vi.handle_records(&mut cx, Span::from(&mut records[..]));
    assert_eq!(result, Err(EventError::NoPendingReceive { endpoint: vi.connection().endpoint() }));
}

#[test]
fn broken_connection_flushes_sends_only_after_engine_has_released_them() {
    let mut fixture = Fixture::new();
    let index = fixture.create_connected_vi();
    let (vi, mut cx) = fixture.vis.borrow(&mut fixture.tx, index);
    for _ in 0..3 {
        vi.post_send(&mut cx, Descriptor::send(Data::None)).unwrap();
    }
    vi.handle_acknowledged(&mut cx, 1);
    assert_eq!(vi.take_completion(&mut cx, Queue::Send).unwrap().result, Ok(()));
    vi.break_connection(&mut cx, Cause::Unreachable);
    vi.handle_released(&mut cx);
    assert!(vi.take_completion(&mut cx, Queue::Send).is_none(), "one of two releases is outstanding");
    vi.handle_released(&mut cx);
    let completions = std::iter::from_fn(|| vi.take_completion(&mut cx, Queue::Send));
    let expected_result = Err(Fault { peer: PEER_MAC, cause: Cause::Unreachable });
    let expected = [(expected_result, false), (expected_result, true)];
    assert!(completions.map(|completion| (completion.result, completion.is_flushed)).eq(expected));
}

#[test]
fn deregistration_breaks_only_vis_with_pending_descriptor_in_region() {
    let (mut fixture, buffer) = (Fixture::new(), Buffer::from(vec![0; 64]));
    // SAFETY: `buffer` outlives every use of the extent, and is not dereferenced.
    #[allow(unsafe_code)]
    let extent = unsafe { buffer.extent(fixture.tx.memory.address_space()) };
    let [region, other_region] = [(); 2].map(|()| {
        fixture
            .tx
            .memory
            .register_region(&mut fixture.tx.channel, extent, MemoryAttributes::default())
            .unwrap()
    });
    let build_segment = |handle: MemoryHandle| Segment { address: 0, handle, len: 8 };
    let indexes = [(); 4].map(|()| fixture.create_connected_vi());

    let (receiver, mut cx) = fixture.vis.borrow(&mut fixture.tx, indexes[0]);
    receiver.post_receive(&mut cx, build_segment(region).into(), 0).unwrap();
    let (sender, mut cx) = fixture.vis.borrow(&mut fixture.tx, indexes[1]);
    sender.post_send(&mut cx, Descriptor::send([other_region, region].map(build_segment).to_vec())).unwrap();
    let (finished_sender, mut cx) = fixture.vis.borrow(&mut fixture.tx, indexes[2]);
    finished_sender.post_send(&mut cx, Descriptor::send(build_segment(region))).unwrap();
    finished_sender.handle_acknowledged(&mut cx, 1);
    let (other_receiver, mut cx) = fixture.vis.borrow(&mut fixture.tx, indexes[3]);
    other_receiver.post_receive(&mut cx, build_segment(other_region).into(), 0).unwrap();

    fixture.vis.handle_deregistration(&mut fixture.tx, region);
    let broken = State::Error(Fault { peer: PEER_MAC, cause: Cause::Protection });
    let states = indexes.map(|index| fixture.vis.get(index).connection().state());
    assert_eq!(states, [broken, broken, State::Connected, State::Connected]);
}

#[test]
fn connection_request_is_queued_only_while_listener_exists() {
    let (mut fixture, discriminator) = (Fixture::new(), Discriminator::from("service"));
    fixture.receive_cm_message(CmMessageKind::Request, Endpoint::default());
    assert_eq!(fixture.take_sent_cm_kinds(), [CmMessageKind::NoMatch]);

    fixture.manager.add_listener(discriminator.clone()).unwrap();
    fixture.receive_cm_message(CmMessageKind::Request, Endpoint::default());
    fixture.receive_cm_message(CmMessageKind::Request, Endpoint::default());
    assert_eq!(
        fixture.manager.take_request(&discriminator).unwrap().address,
        ViAddr::new(PEER_MAC, "client")
    );
    assert_eq!(fixture.take_sent_cm_kinds(), []);
    fixture.manager.remove_listener(&mut fixture.tx, &discriminator);
    assert_eq!(fixture.take_sent_cm_kinds(), [CmMessageKind::NoMatch]);
}

#[test]
fn accept_after_rejection_is_answered_with_disconnect() {
    let mut fixture = Fixture::new();
    let index = fixture.vis.insert(ViAttributes::default(), [None; 2]).unwrap();
    let (vi, mut cx) = fixture.vis.borrow(&mut fixture.tx, index);
    vi.bind(&mut cx, PEER_MAC);
    vi.connection_mut().start_attempt(cx.tx, &"client".into(), &"service".into(), ConnectAttempt::Client);
    let endpoint = vi.connection().endpoint();
    fixture.receive_cm_message(CmMessageKind::Reject, endpoint);
    fixture.receive_cm_message(CmMessageKind::Accept, endpoint);
    assert_eq!(fixture.take_sent_cm_kinds(), [CmMessageKind::Request, CmMessageKind::Disconnect]);
    let result = fixture.vis.borrow(&mut fixture.tx, index).0.connection_mut().take_attempt_result();
    assert!(matches!(result, Some(Err(Error::Rejected(PEER_MAC)))));
}

#[test]
fn receive_with_invalid_handle_is_not_added_to_region_index() {
    let mut fixture = Fixture::new();
    let index = fixture.vis.insert(ViAttributes::default(), [None; 2]).unwrap();
    let (vi, mut cx) = fixture.vis.borrow(&mut fixture.tx, index);
    let handle = MemoryHandle(u32::MAX);
    vi.post_receive(&mut cx, Data::Segment(Segment { handle, address: 0, len: 8 }), 0).unwrap();
    vi.bind(&mut cx, PEER_MAC);
    assert!(cx.shared.region_index.take_users(handle).is_empty());
}
