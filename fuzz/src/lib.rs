//! What the fuzz targets share.

use std::hint::black_box;
use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::time::Duration;

use boltmesh_engine::link::{Arrival, MAX_MESSAGE_BYTES};
use boltmesh_engine::{Control, Engine, GroupId, GroupRank, Kind, Request, Settings, WorldRank};
use boltmesh_reduce::{DType, Op};
use boltmesh_schedule::Graph;

/// Calls `read` with a loopback connection on which `bytes` come, and then its end.
pub fn over_tcp(bytes: &[u8], read: impl FnOnce(TcpStream)) {
    static LISTENER: LazyLock<TcpListener> =
        LazyLock::new(|| TcpListener::bind("127.0.0.1:0").unwrap());
    let mut sender = TcpStream::connect(LISTENER.local_addr().unwrap()).unwrap();
    let (receiver, _) = LISTENER.accept().unwrap();
    // Ending with a reset frees the port at once.
    rustix::net::sockopt::set_socket_linger(&receiver, Some(Duration::ZERO)).unwrap();
    // More might not fit the socket's buffer.
    sender
        .write_all(&bytes[..bytes.len().min(32 << 10)])
        .unwrap();
    sender.shutdown(Shutdown::Write).unwrap();
    read(receiver);
}

/// Checks a message's lengths, and touches both ends of each piece.
///
/// # Safety
/// The message has not been released.
pub unsafe fn inspect(arrival: &Arrival) {
    assert!(arrival.len <= MAX_MESSAGE_BYTES);
    assert_eq!(
        arrival.pieces.iter().map(|piece| piece.len).sum::<usize>(),
        arrival.len
    );
    for piece in arrival.pieces.iter().filter(|piece| piece.len > 0) {
        // SAFETY: a link keeps the pieces until the message is released.
        black_box(unsafe { (*piece.start, *piece.start.add(piece.len - 1)) });
    }
}

/// What another rank sends.
pub enum Input<'a> {
    /// A message that has been read.
    Message(Control),
    /// Bytes of its control connection.
    Segment(&'a [u8]),
}

/// Gives messages to rank 0 of three, which is in an all-reduce and a receive, and then lets it close.
pub fn harass<'a>(messages: impl Iterator<Item = (usize, Input<'a>)>) {
    let (mut sum, mut received) = (vec![0u8; 16], vec![0u8; 16]);
    let mut engine = Engine::new(Settings {
        rank: WorldRank(0),
        hosts: Vec::new(),
        cabling: Graph::mesh(3, 0),
        checksum: false,
        timeout: Duration::from_secs(1),
        deadline: None,
    });
    let calls = [
        (Kind::AllReduce, Some(Op::Sum), 0, &mut sum),
        (Kind::Recv, None, 1, &mut received),
    ];
    for (kind, op, peer, buffer) in calls {
        let output = buffer.as_mut_ptr();
        let request = Request {
            kind,
            op,
            dtype: DType::F32,
            peer: GroupRank(peer),
            count: 4,
            input: output,
            output,
            part_bytes: &[],
        };
        // SAFETY: the buffer holds four elements, and outlives the engine.
        unsafe { engine.start(GroupId::WORLD, &request, 1, |_| ()) }.unwrap();
    }
    let mut now = Duration::ZERO;
    let mut tick = |engine: &mut Engine| {
        now += Duration::from_millis(200);
        engine.tick(now);
        while let Some((WorldRank(to), _)) = engine.next_segment() {
            assert!(to == 1 || to == 2);
        }
    };
    for (from, input) in messages {
        match input {
            Input::Message(control) => engine.on_control(WorldRank(from), control),
            Input::Segment(bytes) => engine.on_segment(WorldRank(from), bytes),
        }
        tick(&mut engine);
    }
    black_box((
        engine.view::<Vec<_>>(),
        engine.failure().map(|it| it.diagnostic.to_string()),
    ));
    engine.close();
    (0..26).for_each(|_| tick(&mut engine));
    assert!(engine.is_closed());
}
