//! The HTTP server that clients see.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http_body_util::{BodyExt, Either, Full};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::HeaderValue;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

use crate::health::Phase;
use crate::requests::{CUT, Piece};
use crate::state::Server;
use crate::{TICK, access, metrics};

const PAGE: &str = include_str!("page.html");
const POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
    img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const JSON: &str = "application/json";
const COMPLETIONS: [&str; 3] = [
    "/v1/chat/completions",
    "/chat/completions",
    "/v1/completions",
];

/// Beyond one for each request, for clients that are idle or only look.
const SPARE_CONNECTIONS: usize = 1024;
/// How long a connection may stay idle, or take over a request's headers.
const IDLE: Duration = Duration::from_secs(30);
/// How long a client may take over a request's body.
const UPLOAD: Duration = Duration::from_secs(120);
/// How long the body of a refused request is read, so that its client gets to read the refusal.
const DRAIN: Duration = Duration::from_secs(5);

type Response = hyper::Response<Either<Full<Bytes>, Stream>>;

pub async fn accept(listener: TcpListener, server: Arc<Server>) {
    let connections = server.settings.queue + SPARE_CONNECTIONS;
    // Clients must never take the files that a restart needs.
    boltmesh_launch::allow_files(connections + 256 + 8 * server.settings.cluster.hosts.len());
    let places = Arc::new(Semaphore::new(connections));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(TICK).await;
            continue;
        };
        let _ = socket.set_nodelay(true);
        let server = server.clone();
        let service = service_fn(move |request| respond(request, server.clone()));
        tokio::spawn(async move {
            let mut http = http1::Builder::new();
            http.timer(TokioTimer::new()).header_read_timeout(IDLE);
            // A client that breaks off has nobody to tell.
            let _ = http.serve_connection(TokioIo::new(socket), service).await;
            drop(place);
        });
    }
}

async fn respond(request: Request<Incoming>, server: Arc<Server>) -> Result<Response, Infallible> {
    let (head, mut body) = request.into_parts();
    let access = access::check(&head.headers, server.settings.key.as_deref());
    let is_get = [Method::GET, Method::HEAD].contains(&head.method);
    let model = || json!({"id": server.settings.model, "object": "model", "created": 0, "owned_by": "boltmesh"});
    let response = match (head.uri.path(), access) {
        // The page holds no data, and asks for the key.
        ("/", Ok(()) | Err((401, _))) if is_get => reply(200, "text/html; charset=utf-8", PAGE),
        ("/health", Ok(()) | Err((401, _))) if is_get => {
            let health = server.health();
            let status = if health.state == Phase::Ready {
                200
            } else {
                503
            };
            // A monitor without the key learns no names.
            let brief = json!({"state": health.state, "cause": null, "restarts": health.restarts, "ranks": []});
            reply(
                status,
                JSON,
                access.map_or(brief, |()| json!(health)).to_string(),
            )
        }
        (_, Err((status, reason))) => refusal(status, reason),
        ("/metrics", _) if is_get => reply(200, metrics::KIND, metrics::render(&server.health())),
        ("/v1/models", _) if is_get => reply(
            200,
            JSON,
            json!({"object": "list", "data": [model()]}).to_string(),
        ),
        (path, _) if is_get && path.starts_with("/v1/models/") => {
            reply(200, JSON, model().to_string())
        }
        (path, _) if head.method == Method::POST && COMPLETIONS.contains(&path) => {
            complete(path, &mut body, &server).await
        }
        (path, _) if COMPLETIONS.contains(&path) => refusal(405, "this path takes only POST"),
        _ => refusal(
            404,
            "this server has POST /v1/chat/completions and /v1/completions, and GET /v1/models, /health and /metrics",
        ),
    };
    if !body.is_end_stream() {
        tokio::spawn(timeout(DRAIN, async move {
            while let Some(Ok(_)) = body.frame().await {}
        }));
    }
    Ok(response)
}

async fn complete(path: &str, body: &mut Incoming, server: &Arc<Server>) -> Response {
    let limit = server.settings.queue;
    let Some((id, pieces)) = server.state().requests.admit(limit) else {
        return refusal(
            429,
            &format!("the server already has {limit} requests, which is its --queue"),
        );
    };
    let mut stream = Stream {
        server: server.clone(),
        id,
        pieces,
        first: None,
    };
    match timeout(UPLOAD, read_object(body, server.settings.max_request_bytes)).await {
        Ok(Ok(bytes)) => server.state().requests.submit(id, path, &bytes),
        Ok(Err((status, reason))) => server
            .state()
            .requests
            .deliver(id, Piece::Error(status, reason)),
        Err(_) => return refusal(408, "the request did not arrive in time"),
    }
    match stream.pieces.recv().await {
        Some(Piece::Done(text)) => reply(200, JSON, text),
        Some(Piece::Error(status, message)) => refusal(status, &message),
        first => {
            stream.first = first;
            response(200, "text/event-stream", Either::Right(stream))
        }
    }
}

/// The body, if it is a JSON object of at most `limit` bytes.
async fn read_object(body: &mut Incoming, limit: usize) -> Result<Vec<u8>, (u16, String)> {
    let mut bytes = Vec::new();
    loop {
        if body.size_hint().lower().saturating_add(bytes.len() as u64) > limit as u64 {
            let reason = format!(
                "the request is over {} MiB, which is the server's --max-request",
                limit >> 20
            );
            return Err((413, reason));
        }
        match body.frame().await {
            Some(Ok(frame)) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
            Some(Err(error)) => return Err((400, format!("the request cannot be read: {error}"))),
            None => break,
        }
    }
    match serde_json::from_slice::<IgnoredAny>(&bytes) {
        Ok(_) if bytes.trim_ascii_start().starts_with(b"{") => Ok(bytes),
        Ok(_) => Err((400, "the request must be a JSON object".into())),
        Err(error) => Err((400, format!("the request is not JSON: {error}"))),
    }
}

/// A request's answer. Dropping it gives up the request's place, and stops the work on it.
struct Stream {
    server: Arc<Server>,
    id: u64,
    pieces: UnboundedReceiver<Piece>,
    first: Option<Piece>,
}

impl Body for Stream {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let piece = match self.first.take() {
            None => ready!(self.pieces.poll_recv(context)),
            first => first,
        };
        let text = match piece {
            Some(Piece::Event(text)) => text,
            // OpenAI's clients raise this event as an error.
            Some(Piece::Error(status, message)) => format!("data: {}\n\n", error(status, &message)),
            Some(Piece::Done(_)) | None => return Poll::Ready(None),
        };
        Poll::Ready(Some(Ok(Frame::data(text.into()))))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.server.state().requests.leave(self.id);
    }
}

/// In the form of OpenAI's API.
fn error(status: u16, message: &str) -> Value {
    let kind = match status {
        401 | 403 => "authentication_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": message, "type": kind, "param": null, "code": status.to_string()}})
}

fn refusal(status: u16, message: &str) -> Response {
    let mut response = reply(status, JSON, error(status, message).to_string());
    let (name, value) = match status {
        401 => ("www-authenticate", "Bearer"),
        405 => ("allow", "POST"),
        429 | 503 => ("retry-after", "1"),
        // OpenAI's clients would send it again, and it may be what made the ranks fail.
        500 | CUT => ("x-should-retry", "false"),
        _ => return response,
    };
    (response.headers_mut()).insert(name, HeaderValue::from_static(value));
    response
}

fn reply(status: u16, kind: &'static str, text: impl Into<Bytes>) -> Response {
    response(status, kind, Either::Left(Full::new(text.into())))
}

fn response(status: u16, kind: &'static str, body: Either<Full<Bytes>, Stream>) -> Response {
    hyper::Response::builder()
        .status(status)
        .header("content-type", kind)
        .header("cache-control", "no-store")
        .header("x-content-type-options", "nosniff")
        .header("content-security-policy", POLICY)
        .body(body)
        .expect("the statuses and headers are ours")
}
