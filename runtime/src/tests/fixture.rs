//! A model for both targets: `y = 4 * table[ids]`, as a look-up and two equal layers.

use std::fs;
use std::num::NonZeroUsize;
use std::process::Command;

use kernym_naming::Origin;
use tempfile::TempDir;

use crate::manifest::*;
use crate::{Artifact, DType, Element, Result, Session, SessionOptions, Tensor};

pub const SYMBOLS: [&str; 3] = ["embed_compute_gather", "l_0_compute_add", "l_1_compute_add"];
pub const FAULT: &str = "an index is out of range";
pub const LENGTH: usize = 96;
pub const ROWS: usize = 10;

const C_SOURCE: &str = "
    void embed_compute_gather(void **a, long begin, long end, void *scratch) {
        long *ids = a[0]; float *table = a[1], *out = a[2]; unsigned *fault = a[3];
        for (long i = begin; i < end; i++)
            if ((unsigned long)ids[i] < 10) out[i] = table[ids[i]]; else *fault = 1;
    }
    #define LAYER(name) void name(float **a, long begin, long end, void *scratch) { \\
        for (long i = begin; i < end; i++) a[1][i] = FACTOR * a[0][i]; }
    LAYER(l_0_compute_add)
    LAYER(l_1_compute_add)";

/// An artifact in a temporary folder. Its manifest is written when it is opened.
pub struct Fixture {
    pub dir: TempDir,
    pub manifest: Manifest,
}

impl Fixture {
    /// The model's manifest and weights, with no code yet.
    pub fn new(machine: Machine, launch: Launch) -> Self {
        let floats = buffer(4 * LENGTH);
        let table = Buffer { weight_offset: Some(BUFFER_ALIGNMENT), ..buffer(4 * ROWS) };
        let gather = kernel(SYMBOLS[0], &[0, 1], &[2], launch);
        let manifest = Manifest {
            inputs: vec![Port { index_bound: Some(ROWS), ..port("ids", DType::I64, &[LENGTH], 0) }],
            outputs: vec![port("y", DType::F32, &[LENGTH], 4)],
            buffers: vec![buffer(8 * LENGTH), table, floats.clone(), floats.clone(), floats],
            kernels: vec![
                Kernel { body: 1, faults: vec![FAULT.into()], ..gather },
                kernel(SYMBOLS[1], &[2], &[3], launch),
                kernel(SYMBOLS[2], &[3], &[4], launch),
            ],
            ..empty_manifest(machine)
        };
        let fixture = Self { dir: TempDir::new().unwrap(), manifest };
        let padding = [0xff; BUFFER_ALIGNMENT as usize];
        fixture.write(WEIGHTS_FILE, [&padding, table_tensor().bytes()].concat());
        fixture
    }

    pub fn cpu() -> Self {
        let launch = Launch::Cpu { units: LENGTH as u64, scratch_bytes: 0 };
        let fixture = Self::new(Machine::Cpu { features: vec!["sse2".into()] }, launch);
        fixture.compile_layers("2");
        fixture
    }

    /// Replaces the library with one whose layers multiply by `factor`.
    pub fn compile_layers(&self, factor: &str) {
        self.compile(&C_SOURCE.replace("FACTOR", factor));
    }

    pub fn compile(&self, source: &str) {
        self.write("kernels.c", source);
        let dir = self.dir.path();
        let arguments = ["-shared", "-fPIC", "-nostdlib", "-O1", "kernels.c", "-o", "new.so"];
        assert!(Command::new("cc").args(arguments).current_dir(dir).status().unwrap().success());
        fs::rename(dir.join("new.so"), dir.join(CPU_LIBRARY_FILE)).unwrap();
    }

    pub fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.dir.path().join(file), contents).unwrap();
    }

    pub fn open(&self) -> Result<Artifact> {
        self.write(MANIFEST_FILE, serde_json::to_vec(&self.manifest).unwrap());
        Artifact::open(self.dir.path())
    }

    pub fn load(&self, options: &SessionOptions) -> Result<Session> {
        Session::new(&self.open()?, options)
    }

    /// A session with seeded inputs.
    pub fn ready(&self, options: &SessionOptions) -> Session {
        let mut session = self.load(options).unwrap();
        session.seed_missing_inputs(0).unwrap();
        session
    }
}

pub fn threads(count: usize) -> SessionOptions {
    SessionOptions { threads: NonZeroUsize::new(count), ..Default::default() }
}

/// A tensor with one axis, which holds the first `length` of `elements`.
pub fn vector<T: Element>(length: usize, elements: impl Iterator<Item = T>) -> Tensor {
    Tensor::from_slice(&[length], &Vec::from_iter(elements.take(length))).unwrap()
}

/// Row `i` of the table holds `i`.
pub fn table_tensor() -> Tensor {
    vector(ROWS, (0..ROWS).map(|row| row as f32))
}

/// Runs on valid indices, and checks that the result is `factor` times those.
pub fn assert_computes(session: &mut Session, factor: f32) {
    let ids = vector(LENGTH, (0..).map(|i: i64| i * 7 % ROWS as i64));
    session.set_input("ids", &ids).unwrap();
    session.run().unwrap();
    assert_eq!(session.output("y").unwrap(), ids.map(|id: i64| factor * id as f32));
}

/// Checks that a bad index is reported, and that no fault carries over to the next run.
pub fn assert_recovers_from_faults(session: &mut Session) {
    let bad = vector(LENGTH, 0_i64..);
    session.set_input("ids", &bad).unwrap();
    let message = session.run().unwrap_err().to_string();
    assert_eq!(message, format!("{FAULT} (in kernel {})", SYMBOLS[0]));
    assert!(matches!(session.outputs(), Err(crate::Error::NoOutputs)));
    assert_computes(session, 4.0);

    session.set_input("ids", &bad).unwrap();
    session.launch().unwrap();
    assert_computes(session, 4.0);
}

pub fn empty_manifest(machine: Machine) -> Manifest {
    Manifest {
        takes_unaligned: false,
        tensor_maps: Default::default(),
        merging_bodies: Vec::new(),
        cache: None,
        format: FORMAT,
        machine,
        precision: None,
        schedule: Schedule::Tuned,
        dims: Default::default(),
        inputs: vec![],
        outputs: vec![],
        buffers: vec![],
        kernels: vec![],
        open: None,
        removed: vec![],
        digests: Default::default(),
    }
}

pub fn buffer(bytes: usize) -> Buffer {
    Buffer { bytes: bytes as u64, weight_offset: None, weight_file: None }
}

pub fn port(name: &str, dtype: DType, shape: &[usize], buffer: usize) -> Port {
    Port {
        name: name.into(),
        dtype,
        shape: shape.into(),
        buffer,
        index_bound: None,
        fixed_bytes: None,
    }
}

pub fn kernel(symbol: &str, reads: &[usize], writes: &[usize], launch: Launch) -> Kernel {
    let origin = Origin { symbol: symbol.parse().unwrap(), layer: String::new(), sources: vec![] };
    Kernel {
        info: KernelInfo {
            origin,
            schedule: String::new(),
            remarks: vec![],
            work: Work::default(),
        },
        body: 0,
        reads: reads.into(),
        writes: writes.into(),
        launch,
        faults: vec![],
    }
}
