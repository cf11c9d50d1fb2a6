//! A small HTTP server on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, thread};

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub authorization: Option<String>,
    /// How many requests with this method and path came before.
    pub repeats: usize,
}

#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: &'static str,
    /// The `Content-Length`, if it isn't the body's.
    pub length: Option<usize>,
    /// The pause before the headers, and before each byte of the body.
    pub pauses: [Duration; 2],
}

impl Reply {
    pub fn new(status: u16, body: &'static str) -> Self {
        Self { status, body, ..Self::default() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    fn send(self, has_body: bool, mut stream: &TcpStream) -> io::Result<()> {
        let length = self.length.unwrap_or(self.body.len());
        let mut head = format!("HTTP/1.1 {} Mock\r\nConnection: close\r\nContent-Length: {length}\r\n", self.status);
        head.extend(self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        thread::sleep(self.pauses[0]);
        stream.write_all((head + "\r\n").as_bytes())?;
        for byte in self.body.bytes().filter(|_| has_body) {
            thread::sleep(self.pauses[1]);
            stream.write_all(&[byte])?;
        }
        Ok(())
    }
}

pub struct Server {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn new(answer: impl Fn(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let requests = server.requests.clone();
        thread::spawn(move || {
            for stream in listener.incoming().map(Result::unwrap) {
                let mut requests = requests.lock().unwrap();
                let request = read(&stream, &requests);
                let (reply, has_body) = (answer(&request), request.method == "GET");
                requests.push(request);
                thread::spawn(move || reply.send(has_body, &stream));
            }
        });
        server
    }

    pub fn requests(&self) -> Vec<Request> {
        self.requests.lock().unwrap().clone()
    }

    pub fn count(&self, method: &str) -> usize {
        self.requests().iter().filter(|request| request.method == method).count()
    }
}

fn read(stream: &TcpStream, earlier: &[Request]) -> Request {
    let lines = Vec::from_iter(BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()));
    let [method, path] = [0, 1].map(|at| lines[0].split(' ').nth(at).unwrap().to_owned());
    let authorization = lines.iter().find_map(|line| line.strip_prefix("authorization: ")).map(Into::into);
    let repeats = earlier.iter().filter(|it| it.method == method && it.path == path).count();
    Request { method, path, authorization, repeats }
}
