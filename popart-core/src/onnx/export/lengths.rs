//! The nodes that compute, from the inputs' shapes, what follows an open dimension.

use super::open::{Formula, Limit, Pattern, Table};
use super::writer::{Site, Writer};
use crate::ir::Attributes;
use crate::primitives::Function;
use crate::types::{DataType, Result, TensorData, TensorInfo};

impl Writer<'_> {
    /// A list of integers.
    pub fn vector(&mut self, site: &Site<'_>, formulas: &[Formula]) -> Result<String> {
        self.list(site.names, formulas, DataType::I64)
    }

    /// `names` are those of the graph's tensors.
    fn list(&mut self, names: &[String], formulas: &[Formula], data_type: DataType) -> Result<String> {
        if let Some(integers) = formulas.iter().map(Formula::fixed).collect::<Option<Vec<_>>>() {
            return match data_type {
                DataType::I64 => self.integers(integers),
                _ => self.constant(&TensorData::from_fn(TensorInfo::new(data_type, [integers.len()]), |at| {
                    integers[at] as f64
                })?),
            };
        }
        let key = (formulas.to_vec(), data_type);
        if let Some(name) = self.scope.formulas.get(&key) {
            return Ok(name.clone());
        }
        let mut each = |formulas: &[Formula]| {
            formulas.chunks(1).map(|formula| self.list(names, formula, data_type)).collect::<Result<Vec<_>>>()
        };
        let name = match formulas {
            [integer] if !integer.is_real() && data_type != DataType::I64 => {
                let integer = self.list(names, formulas, DataType::I64)?;
                self.cast(&integer, data_type)
            }
            [Formula::Real(value)] => {
                self.constant(&TensorData::from_fn(TensorInfo::new(data_type, [1]), |_| value.get())?)
            }
            [Formula::Dimension(number)] => {
                let (input, axis) = self.dimensions[*number].axes[0];
                self.length(&self.inputs[input].clone(), axis)
            }
            [Formula::Axis(tensor, axis)] => self.length(&names[tensor.index()], *axis),
            [Formula::Apply(function, operands)] => {
                let operands = each(operands)?;
                self.map(*function, &Vec::from_iter(operands.iter().map(String::as_str)), data_type)
            }
            _ => {
                let parts = each(formulas)?;
                self.op("Concat", &Vec::from_iter(parts.iter().map(String::as_str)), Attributes::new().with("axis", &0))
            }
        }?;
        Ok(self.scope.formulas.entry(key).or_insert(name).clone())
    }

    fn length(&mut self, tensor: &str, axis: usize) -> Result<String> {
        self.op("Shape", &[tensor], Attributes::new().with("start", &axis).with("end", &(axis + 1)))
    }

    /// An integer with no axes.
    pub fn integer(&mut self, site: &Site<'_>, formula: &Formula) -> Result<String> {
        match formula.fixed() {
            Some(value) => self.constant(&TensorData::from_slice([], &[value])?),
            None => self.vector(site, std::slice::from_ref(formula)).and_then(|list| self.reshape(&list, &[])),
        }
    }

    /// `0, 1, 2…` up to `length`.
    pub fn range(&mut self, site: &Site<'_>, length: &Formula) -> Result<String> {
        let [start, limit, step] = [&0.into(), length, &1.into()].map(|bound| self.integer(site, bound));
        self.op("Range", &[&start?, &limit?, &step?], Attributes::new())
    }

    /// Writes a `Reshape` or an `Expand`.
    pub fn shaped(&mut self, op: &str, x: &str, site: &Site<'_>, lengths: &[Formula]) -> Result<String> {
        let (shape, is_open) = (self.vector(site, lengths)?, lengths.iter().any(|length| length.fixed().is_none()));
        self.op(op, &[x, &shape], Attributes::new().with("allowzero", &(is_open && op == "Reshape").then_some(true)))
    }

    /// One number throughout, in the type of the node's result.
    pub fn filled(&mut self, site: &Site<'_>, lengths: &[Formula], value: f64) -> Result<String> {
        let fixed = lengths.iter().map(|length| Some(length.fixed()? as usize)).collect::<Option<Vec<_>>>();
        let data = TensorData::from_fn(site.result().with_shape(fixed.as_deref().unwrap_or_default()), |_| value)?;
        let name = self.constant(&data)?;
        if fixed.is_some() { Ok(name) } else { self.shaped("Expand", &name, site, lengths) }
    }

    pub fn table(&mut self, Table { pattern, lengths, parameters }: &Table, site: &Site<'_>) -> Result<String> {
        let (own, rank, none) = (site.result().data_type(), lengths.len(), Attributes::new);
        let data_type = match own {
            _ if !parameters.iter().any(Formula::is_real) => DataType::I64,
            DataType::F16 | DataType::BF16 | DataType::F32 => DataType::F32,
            _ => DataType::F64,
        };
        let parameter = |writer: &mut Self, at: usize| writer.list(site.names, &parameters[at..=at], data_type);
        let positions = |writer: &mut Self, axis: usize| {
            writer.range(site, &lengths[axis]).and_then(|range| writer.along_first(&range, rank - axis))
        };
        let (values, fit) = match pattern {
            Pattern::Listed => (self.list(site.names, parameters, data_type)?, "Reshape"),
            Pattern::Ramp => {
                let mut sum = (parameters[0] != 0.into()).then(|| parameter(self, 0)).transpose()?;
                for axis in (0..rank).filter(|axis| parameters[axis + 1] != 0.into()) {
                    let mut term = positions(self, axis)?;
                    if data_type != DataType::I64 {
                        term = self.cast(&term, data_type)?;
                    }
                    if parameters[axis + 1] != 1.into() {
                        let step = parameter(self, axis + 1)?;
                        term = self.op("Mul", &[&term, &step], none())?;
                    }
                    sum = Some(sum.map_or(Ok(term.clone()), |sum| self.op("Add", &[&sum, &term], none()))?);
                }
                (sum.map_or_else(|| parameter(self, 0), Ok)?, "Expand")
            }
            Pattern::Triangle => {
                let (rows, columns) = (positions(self, rank - 2)?, positions(self, rank - 1)?);
                let (diagonals, edge) =
                    (self.op("Sub", &[&columns, &rows], none())?, self.vector(site, &parameters[..1])?);
                let is_below = self.map(Function::LessEqual, &[&diagonals, &edge], DataType::I64)?;
                let (below, above) = (parameter(self, 1)?, parameter(self, 2)?);
                (self.op("Where", &[&is_below, &below, &above], none())?, "Expand")
            }
        };
        let table = self.shaped(fit, &values, site, lengths)?;
        if data_type == own { Ok(table) } else { self.cast(&table, own) }
    }

    /// `x`, by way of nodes that fail beyond a limit, and are named after it. ONNX has no op that asserts.
    pub fn limited(&mut self, x: &str, limits: &[Limit]) -> Result<String> {
        let mut shape = self.op("Shape", &[x], Attributes::new())?;
        for Limit { excess, text } in limits {
            let (zero, excess) = (self.integers([0])?, self.list(&[], std::slice::from_ref(excess), DataType::I64)?);
            let excess = self.reshape(&excess, &[])?;
            let zero = self.op("Gather", &[&zero, &excess], Attributes::new())?;
            self.name_last_node(text);
            shape = self.op("Add", &[&shape, &zero], Attributes::new())?;
        }
        self.op("Reshape", &[x, &shape], Attributes::new().with("allowzero", &true))
    }
}
